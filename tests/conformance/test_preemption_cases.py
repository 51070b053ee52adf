"""YARN's own preemption cases, through the quotas, picking and marks that `Scheduler.preempt` uses.

The cases give demand as amounts, with no waiting job whose start could end the picking early, so
here a quota is always used up. `tests/scheduler/preemption/` covers the rest of a round.
"""

import json
import math
from collections import Counter
from pathlib import Path

import pytest

from shoal.resources import Resources
from shoal.scheduler.policy import Preemption, Queue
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


def load_cases():
    if not CASES.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"{CASES} is absent"))]
    cases = []
    for case in json.loads(CASES.read_text()):
        slip = UPSTREAM_SLIPS.get(case["id"])
        marks = [pytest.mark.xfail(reason=slip, strict=True)] if slip else []
        cases.append(pytest.param(case, id=case["id"], marks=marks))
    return cases


def amount(value):
    return Resources(*value) if isinstance(value, list) else Resources(value)


class Case:
    def __init__(self, case):
        self.case, policy = case, case["policy"]
        self.settings = Preemption(
            grace=policy["max_wait_before_kill_ms"] / 1000,
            total_per_round=policy["total_preemption_per_round"],
            natural_termination_factor=policy["natural_termination_factor"],
            dead_zone=policy["max_ignored_over_capacity"],
            observe_only=policy["observe_only"],
            select_for_reservations=policy["select_based_on_reserved_containers"],
            balance=policy["balance_after_satisfied"],
            balance_grace=policy["balance_max_wait_before_kill_ms"] / 1000,
        )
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
        below = [q for q in self.case["queues"] if q["path"].rpartition(".")[0] == path]
        protected = self.case["policy"]["disable_preemption"]
        queue = Queue(
            path=path,
            priority=entry.get("priority", 0),
            children_by_priority=any("priority" in child for child in below),
            protected=any(p == "root" or f"{path}.".startswith(f"{p}.") for p in protected),
        )
        total = partition["total"]
        on = entry["on"].get(label, {}) if path else {"guaranteed": total, "max": total}
        maximum = on.get("max", 0) or (0 if partition["exclusive"] else total)
        keys = [] if below else ["used", "pending", "reserved"]
        return QueueSnapshot(
            queue,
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
        ideal = {path: got[0] for (path, label), got in targets.ideals.items() if not label}
        return {"marked": by_app(marked), "killed": by_app(killed), "ideal": ideal}

    def _in_order(self, selection, targets):
        is_owed = selection.target_rule(targets)

        def rule(candidate):
            is_spared = candidate.cost is Cost.JOB and self._masters_are_few(selection, candidate)
            return is_owed(candidate) and not is_spared

        return select_victims(selection, self.candidates, rule, lambda: False)

    def _masters_are_few(self, selection, master):
        """YARN keeps a share of each leaf for application masters, of which shoal has none."""
        path = master.leaf[0]
        (queue,) = [queue for queue in self.case["queues"] if queue["path"] == path]
        guaranteed = amount(queue["on"].get("", {}).get("guaranteed", 0))[0]
        masters = [c for c in self.candidates if c.cost is Cost.JOB and c.leaf[0] == path]
        kept = math.floor(guaranteed * self.case["policy"]["maximum_am_resource_percent"])
        return sum(selection.size_of(candidate)[0] for candidate in masters) <= kept

    def _for_reservations(self, selection, targets):
        wanted = {c.workers[0].node: c.workers[0].size[0] for c in self.reservations}
        running = {node: [] for node in sorted(wanted)}
        for candidate in self.candidates:
            if candidate.workers[0].node in wanted and candidate not in self.reservations:
                running[candidate.workers[0].node].append(candidate)

        def goal(node):
            limit = self.case["nodes"][node]["total"] - wanted[node]
            return lambda: (
                sum(selection.size_of(candidate)[0] for candidate in running[node]) <= limit
            )

        fits = selection.target_rule(targets, entirely=True)
        return clear_nodes(selection, running, lambda c: c.cost < Cost.JOB and fits(c), goal, bool)


def by_app(candidates):
    return Counter(key for c in candidates for key in (c.job, f"{c.job}@{c.workers[0].node}"))


def check(case):
    runner = Case(case)
    for expected in case["rounds"]:
        outcome = runner.run_round(expected["at_ms"] / 1000)
        for field in expected.keys() - {"at_ms"}:
            got = {key: outcome[field][key] for key in expected[field]}
            assert got == expected[field], f"{field} at {expected['at_ms']} ms"


@pytest.mark.parametrize("case", load_cases())
def test_upstream_case(case):
    check(case)


def two_queues(total, size, count, pending, **policy):
    """Each is guaranteed half. `a` runs `count` containers of `size`, and `b` waits."""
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
    check(two_queues(total, size, count, pending, **policy) | {"rounds": rounds})
