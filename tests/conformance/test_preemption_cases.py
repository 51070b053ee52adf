"""Hadoop's preemption test cases, run against shoal in two ways.

As jobs: the containers become running workers and the demand becomes pending jobs, and
`Scheduler.preempt` runs its own round. This covers every case whose amounts jobs can add up to.

As snapshots: each case's queue amounts go straight to the preemption targets, victim selection and
marks. This covers all cases, and also their ideal allocations, which a `Scheduler` does not show.
With no pending job whose start could end the selection, each target is used up, as in YARN.
"""

import itertools
import json
import math
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from shoal.records.jobs import Mode
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.scheduler import Allocation, Policy, Request, Scheduler
from shoal.scheduler.policy import Preemption, Queue, Share
from shoal.scheduler.preemption.marks import Marks
from shoal.scheduler.preemption.snapshot import Candidate, Cost, QueueSnapshot, WorkerSnapshot
from shoal.scheduler.preemption.targets import Selector, compute_targets, grace_of, selectors
from shoal.scheduler.preemption.victims import VictimSelection, clear_nodes, select_victims

CASES = Path(__file__).parents[3] / "shared/cases/preemption/cases.json"
UPSTREAM_SLIPS = {
    "preemption-to-balance-with-custom-timeout": (
        "YARN forgets an earlier selector's pick when it is as large as the remaining target, "
        "and so takes one container more than the queue owes"
    )
}

# The cases in which shoal's round decides otherwise than YARN's, with what shoal must do.
SHOAL_DIFFERS = {
    # YARN clears the node that holds the reservation: n1, with 4 of the 9 free. shoal clears the
    # node that costs least: n2, with 5 free.
    "preemption-for-simple-reserved-container": [
        {"at_ms": 0, "marked": {"app1": 4, "app1@n2": 4, "app2": 0}}
    ],
    # The worker of 50 needs all of n1. YARN will not stop the master there, so it takes the 15 that
    # are owed from n2, and the worker stays pending. shoal stops a whole job if nothing less lets
    # an owner start: it clears n1, and takes the other 5 from n2 for the small workers.
    "reserved-selector-skips-am-container": [
        {"at_ms": 0, "marked": {"app1": 15, "app1@n1": 10, "app1@n2": 5, "app2": 0}}
    ],
    # 20 are free, but only 5 on each node. YARN counts them as enough for a worker of 9, which then
    # stays pending. shoal gives an owner its guarantee: it stops the two newest workers of 2.
    "preemption-for-reserved-container-respect-available-resources": [
        {"at_ms": 0, "marked": {"app1": 2, "app1@n4": 2}}
    ],
    # YARN reclaims the guarantee and balances in one round. shoal serves a job by one selector in a
    # round, so it first takes what YARN takes without balancing. A test below covers the rest.
    "preemption-to-balance-enabled": [{"at_ms": 0, "marked": {"app2": 5, "app3": 15}}],
    # One container's worth is free and four are asked for, so three must go. YARN's fourth is the
    # slip in UPSTREAM_SLIPS.
    "preemption-to-balance-with-custom-timeout": [
        {"at_ms": 0, "marked": {"app1": 3}, "killed": {"app1": 0}},
        {"at_ms": 1, "marked": {"app1": 0}, "killed": {"app1": 3}},
    ],
}


def load_cases(where=lambda case: True, mark_of=lambda case: None):
    """Return the cases that `where` accepts, as pytest parameters marked by `mark_of(case)`."""
    if not CASES.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"{CASES} is absent"))]
    cases = json.loads(CASES.read_text())
    return [
        pytest.param(case, id=case["id"], marks=mark_of(case) or ())
        for case in cases
        if where(case)
    ]


def xfail_if_upstream_slips(case):
    slip = UPSTREAM_SLIPS.get(case["id"])
    return slip and pytest.mark.xfail(reason=slip, strict=True)


def can_be_stated_as_jobs(case):
    """Return whether some set of jobs adds up to the case's queue amounts.

    Usage above a maximum or above a node's total is no obstacle: both can shrink under their jobs.
    """
    in_containers = Counter()
    for app in case["apps"]:
        for group in app["containers"]:
            label = case["nodes"][group["node"]]["partition"]
            in_containers[app["queue"], label] += group["count"] * group["size"]
    for queue in case["queues"]:
        for label, on in queue["on"].items():
            if on.get("used", 0) != in_containers[queue["path"], label]:
                return False  # a queue's usage is not the sum of its containers
            if on.get("reserved", 0) > on.get("pending", 0):
                return False  # a queue has reserved more than it asks for
    return True


def settings_of(case):
    policy = case["policy"]
    return Preemption(
        interval=0,  # the case says when each round runs
        grace=policy["max_wait_before_kill_ms"] / 1000,
        total_per_round=policy["total_preemption_per_round"],
        natural_termination_factor=policy["natural_termination_factor"],
        dead_zone=policy["max_ignored_over_capacity"],
        observe_only=policy["observe_only"],
        select_for_reservations=policy["select_based_on_reserved_containers"],
        balance=policy["balance_after_satisfied"],
        balance_grace=policy["balance_max_wait_before_kill_ms"] / 1000,
    )


def queue_of(case, entry, **fields):
    """Return the queue for an entry of the case's `queues`, with its priority and protection."""
    path, protected = entry["path"], case["policy"]["disable_preemption"]
    return Queue(
        path=path,
        priority=entry.get("priority", 0),
        children_by_priority=any("priority" in child for child in children_of(case, entry)),
        protected=any(p == "root" or f"{path}.".startswith(f"{p}.") for p in protected),
        **fields,
    )


def children_of(case, entry):
    return [queue for queue in case["queues"] if queue["path"].rpartition(".")[0] == entry["path"]]


def amount(value):
    return Resources(*value) if isinstance(value, list) else Resources(value)


class AsSnapshot:
    """A case as a snapshot, with a round like YARN's built from shoal's targets and selection."""

    def __init__(self, case):
        self.case, self.settings = case, settings_of(case)
        self.roots = {label: self._snapshot({"path": ""}, label) for label in case["partitions"]}
        self.candidates, self.reservations = [], set()
        for age, app in enumerate(case["apps"]):
            # An app's reservations are tried before its running containers.
            for group in sorted(app["containers"], key=lambda g: g.get("kind") == "reserved"):
                for _ in range(group["count"]):
                    self._add(app, age, group)
        self.candidates.sort(key=lambda candidate: candidate.sort_key)
        self.marks = Marks()

    def _snapshot(self, entry, label):
        path, partition = entry["path"], self.case["partitions"][label]
        below = children_of(self.case, entry)
        total = partition["total"]
        on = entry["on"].get(label, {}) if path else {"guaranteed": total, "max": total}
        maximum = on.get("max", 0) or (0 if partition["exclusive"] else total)
        keys = [] if below else ["used", "pending", "reserved"]
        return QueueSnapshot(
            queue_of(self.case, entry),
            amount(on.get("guaranteed", 0)),
            amount(maximum),
            *(amount(on.get(key, 0)) for key in keys),
            children=[self._snapshot(child, label) for child in below],
        )

    def _add(self, app, age, group):
        leaf = app["queue"], self.case["nodes"][group["node"]]["partition"]
        candidate = Candidate(
            job=app["id"],
            workers=(
                WorkerSnapshot(len(self.candidates), leaf, group["node"], amount(group["size"])),
            ),
            cost=Cost.JOB if group.get("kind") == "am" else Cost.WORKER,
            seniority=(-age,),
            borrowed=group.get("kind") == "borrowed",
        )
        self.candidates.append(candidate)
        if group.get("kind") == "reserved":
            self.reservations.add(candidate)

    def run_round(self, now):
        selection, graces = VictimSelection(amount(self.case["cluster_total"]), self.settings), {}
        for selector in selectors(self.settings):
            targets = compute_targets(self.roots, self.settings, selector, selection.budget)
            choose = self._for_reservations if selector is Selector.RESERVED else self._in_order
            graces |= dict.fromkeys(choose(selection, targets), grace_of(selector, self.settings))
        serials = {candidate.workers[0].serial: candidate for candidate in graces}
        killed = [c for serial, c in serials.items() if self.marks.due.get(serial, math.inf) <= now]
        victims = [(serial, graces[candidate]) for serial, candidate in serials.items()]
        marked = [serials[serial] for serial in self.marks.mark_new(victims, now, self.settings)]
        for candidate in killed:
            self.marks.forget(candidate.workers[0].serial)
        self.marks.expire(now)
        ideal = {path: got.millicpus for (path, label), got in targets.ideals.items() if not label}
        return {"marked": self._by_app(marked), "killed": self._by_app(killed), "ideal": ideal}

    def _by_app(self, candidates):
        return count_by_app((c.job, c.workers[0].node) for c in candidates)

    def _in_order(self, selection, targets):
        is_owed = selection.target_rule(targets)

        def rule(candidate):
            is_spared = candidate.cost is Cost.JOB and self._masters_are_few(selection, candidate)
            return is_owed(candidate) and not is_spared

        return select_victims(selection, self.candidates, rule, lambda: False)

    def _masters_are_few(self, selection, master):
        """Return whether a leaf's application masters are within the share YARN spares."""
        path = master.leaf[0]
        (queue,) = [queue for queue in self.case["queues"] if queue["path"] == path]
        guaranteed = amount(queue["on"].get("", {}).get("guaranteed", 0)).millicpus
        masters = [c for c in self.candidates if c.cost is Cost.JOB and c.leaf[0] == path]
        kept = math.floor(guaranteed * self.case["policy"]["maximum_am_resource_percent"])
        return sum(selection.size_of(candidate).millicpus for candidate in masters) <= kept

    def _for_reservations(self, selection, targets):
        wanted = {c.workers[0].node: c.workers[0].size.millicpus for c in self.reservations}
        running = {node: [] for node in sorted(wanted)}
        for candidate in self.candidates:
            if candidate.workers[0].node in wanted and candidate not in self.reservations:
                running[candidate.workers[0].node].append(candidate)

        def goal(node):
            limit = self.case["nodes"][node]["total"] - wanted[node]
            return lambda: (
                sum(selection.size_of(candidate).millicpus for candidate in running[node]) <= limit
            )

        fits = selection.target_rule(targets, entirely=True)
        return clear_nodes(selection, running, lambda c: c.cost < Cost.JOB and fits(c), goal, bool)


class AsJobs:
    """A case as nodes, queues and jobs in a `Scheduler`. One unit of the resource is a millicpu.

    A YARN app becomes jobs of independent workers. Its master, of which shoal has none, becomes a
    gang of one, which like a master is preempted last; the share that YARN spares for masters has
    no counterpart. A reservation becomes a pending job of one worker of that size. The rest of a
    leaf's demand becomes a pending job whose workers are as large as the containers allow.
    """

    def __init__(self, case):
        self.case, self.app_of, self.serials, self.marks = case, {}, itertools.count(), []
        shared = [label for label, part in case["partitions"].items() if not part["exclusive"]]
        self.scheduler = Scheduler(
            Policy(
                root=self._queue({"path": "", "on": {}}),
                non_exclusive_labels=frozenset(shared),
                preemption=settings_of(case),
            )
        )
        for name, node in case["nodes"].items():
            spec = NodeSpec(name=name, resources=amount(node["total"]), label=node["partition"])
            self.scheduler.set_node(spec, usable=True)
        for app in case["apps"]:
            self._add_app(app)
        unit = math.gcd(*(group["size"] for app in case["apps"] for group in app["containers"]))
        for queue in case["queues"]:
            for label, on in queue["on"].items():
                if demand := on.get("pending", 0) - on.get("reserved", 0):
                    count, rest = divmod(demand, unit)
                    assert not rest
                    self.scheduler.ask(
                        self._add_job(None, queue["path"], label, unit, count), 1, count
                    )
        self._check_queues()

    def _queue(self, entry):
        shares = {
            label: Share(amount=amount(on["guaranteed"]), max_amount=amount(on["max"]))
            for label, on in entry["on"].items()
        }
        children = tuple(map(self._queue, children_of(self.case, entry)))
        return queue_of(self.case, entry, shares=shares, children=children)

    def _add_job(self, app, queue, label, size, count, mode=Mode.INDEPENDENT):
        order = len(self.app_of)
        job = f"job{order}"
        self.app_of[job] = app
        self.scheduler.add_job(
            Request(
                job=job,
                order=order,
                user="ana",
                queue=queue,
                label=label,
                mode=mode,
                min_workers=count,
                max_workers=count,
                resources=amount(size),
            )
        )
        return job

    def _add_app(self, app):
        """Add a job for each kind, size and requested label among the app's containers."""
        nodes_by_job = defaultdict(list)
        for group in app["containers"]:
            kind = group.get("kind")
            label = "" if kind == "borrowed" else self.case["nodes"][group["node"]]["partition"]
            nodes_by_job[kind, label, group["size"]] += [group["node"]] * group["count"]
        for (kind, label, size), nodes in nodes_by_job.items():
            mode = Mode.GANG if kind == "am" else Mode.INDEPENDENT
            job = self._add_job(app["id"], app["queue"], label, size, len(nodes), mode)
            if kind == "reserved":
                self.scheduler.ask(job, 1, len(nodes))
                continue
            for node in nodes:
                self.scheduler.restore(
                    Allocation(serial=next(self.serials), job=job, node=node, gpus=(), since=0)
                )

    def _check_queues(self):
        """Assert that each leaf has the guarantee, maximum and usage that the case gives it."""
        for label, partition in self.case["partitions"].items():
            amounts = {queue["path"]: queue["on"][label] for queue in self.case["queues"]}
            for leaf in (queue for queue in self.scheduler.queues(label) if queue.is_leaf):
                on = amounts[leaf.name]
                maximum = min(on["max"], amounts.get(leaf.name.rpartition(".")[0], on)["max"])
                stated = on["guaranteed"], maximum, on["used"] - on["reserved"]
                shares = leaf.guaranteed, leaf.maximum, leaf.used
                assert [share * partition["total"] for share in shares] == pytest.approx(stated)

    def run_round(self, now):
        """Schedule and then preempt, as the controller does. No victim leaves by itself.

        The scheduler kills nothing, so a victim of an earlier round counts as killed in the first
        round after the grace that the scheduler gave it.
        """
        killed = [victim for due, victim in self.marks if due <= now]
        self.marks = [(due, victim) for due, victim in self.marks if due > now]
        self.scheduler.schedule(now)
        marked = self.scheduler.preempt(now)
        self.marks += [(now + victim.grace, victim) for victim in marked]
        return {"marked": self.by_app(marked), "killed": self.by_app(killed)}

    def by_app(self, victims):
        return count_by_app((self.app_of[v.allocation.job], v.allocation.node) for v in victims)


def count_by_app(containers):
    """Count (app, node) pairs under the keys that the cases use: "app" and "app@node"."""
    return Counter(key for app, node in containers for key in (app, f"{app}@{node}"))


def check(runner, rounds, unchecked=()):
    for expected in rounds:
        outcome = runner.run_round(expected["at_ms"] / 1000)
        for field in expected.keys() - {"at_ms", *unchecked}:
            got = {key: outcome[field][key] for key in expected[field]}
            assert got == expected[field], f"{field} at {expected['at_ms']} ms"


@pytest.mark.parametrize("case", load_cases(mark_of=xfail_if_upstream_slips))
def test_upstream_case_as_a_snapshot(case):
    check(AsSnapshot(case), case["rounds"])


@pytest.mark.parametrize("case", load_cases(can_be_stated_as_jobs))
def test_upstream_case_as_jobs(case):
    check(AsJobs(case), SHOAL_DIFFERS.get(case["id"], case["rounds"]), unchecked=["ideal"])


@pytest.mark.parametrize(
    "case", load_cases(lambda case: case["id"] == "preemption-to-balance-enabled")
)
def test_balancing_follows_once_the_guarantee_is_reclaimed(case):
    scheduler = AsJobs(case).scheduler
    graces = []
    for now in range(3):
        victims = scheduler.preempt(now)
        graces.append(Counter(victim.grace for victim in victims))
        scheduler.release(*(victim.allocation for victim in victims))
        scheduler.schedule(now)
    assert graces == [{10: 20}, {300: 3}, {}]
    used = {queue.name: queue.held.millicpus for queue in scheduler.queues()}
    assert used["a"] == case["rounds"][0]["ideal"]["a"]
    assert sorted([used["b"], used["c"]]) == [33, 34]  # the ideals of 33 leave one over


@pytest.mark.parametrize("case", load_cases(lambda case: case["id"] == "observe-only"))
def test_an_observing_round_does_choose_victims(case):
    runner = AsJobs(case)
    assert not runner.run_round(0)["marked"]
    # Queue b is owed the 20 that it asks for, and c its guarantee of 20.
    assert runner.by_app(runner.scheduler.observed)["app1"] == 40


def two_queues(total, size, count, pending, **policy):
    """Return a case of two equal queues: `a` runs `count` containers, and `b` has demand."""
    half = [n // 2 for n in total]
    on = {"guaranteed": half, "max": total}
    return {
        "policy": {
            "total_preemption_per_round": 1.0,
            "natural_termination_factor": 1.0,
            "max_ignored_over_capacity": 0.1,
            "max_wait_before_kill_ms": 15_000,
            "observe_only": False,
            "select_based_on_reserved_containers": False,
            "balance_after_satisfied": False,
            "balance_max_wait_before_kill_ms": 300_000,
            "disable_preemption": [],
        }
        | policy,
        "cluster_total": total,
        "partitions": {"": {"total": total, "exclusive": True}},
        "nodes": {"n": {"partition": "", "total": total}},
        "queues": [
            {"path": "a", "on": {"": on | {"used": [n * count for n in size]}}},
            {"path": "b", "on": {"": on | {"pending": pending}}},
        ],
        "apps": [
            {"id": "x", "queue": "a", "containers": [{"count": count, "size": size, "node": "n"}]}
        ],
    }


BUDGET, FACTOR = "total_preemption_per_round", "natural_termination_factor"


@pytest.mark.parametrize(
    ("total", "size", "count", "pending", "policy", "marked"),
    [
        pytest.param([100], [1], 100, [50], {BUDGET: 0.1}, 10, id="the budget caps a round"),
        pytest.param([100], [1], 100, [50], {FACTOR: 0.2}, 10, id="the factor takes a part"),
        pytest.param([100], [1], 100, [50], {BUDGET: 0.1, FACTOR: 0.2}, 2, id="YARN's defaults"),
        pytest.param([100], [1], 100, [2], {FACTOR: 0.2}, 0, id="a small target rounds to nothing"),
        pytest.param([100], [20], 5, [50], {BUDGET: 0.1}, 0, id="none larger than the budget"),
        pytest.param([100], [20], 5, [50], {}, 3, id="the last pick may overshoot"),
        pytest.param([100, 0, 4], [1, 0, 1], 4, [2, 0, 2], {}, 2, id="GPUs alone are owed"),
        pytest.param([100, 0, 4], [1, 0, 1], 4, [50, 0, 0], {}, 0, id="idle CPUs are enough"),
        pytest.param(
            [100, 0, 4], [1, 0, 1], 4, [1, 0, 1], {FACTOR: 0.2}, 1, id="several resources round up"
        ),
    ],
)
def test_what_upstream_does_not_cover(total, size, count, pending, policy, marked):
    rounds = [{"at_ms": 0, "marked": {"x": marked}}, {"at_ms": 15_000, "killed": {"x": marked}}]
    check(AsSnapshot(two_queues(total, size, count, pending, **policy)), rounds)
