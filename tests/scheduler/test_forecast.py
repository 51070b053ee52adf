"""The estimates and the jobs ahead that `shoal why` gives, checked against what then happens."""

import contextlib
import heapq
import itertools
import math
import random
from collections import Counter

from support.policies import LABEL, USERS, random_policy, random_shape
from support.scheduling import Bench, policy, queue

from shoal.errors import JobRejected
from shoal.lifecycle import Cluster, Settings, StartWorker, StopWorker
from shoal.records.jobs import Exit, JobSpec, Mode
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.scheduler import Scheduler

GRACE = 5.0
SEEDS = range(38, 70)


class PlayedCluster:
    """The real job state machine, with workers that run until they are stopped.

    A worker exits a moment after its job's time limit, or at any time in a preemption's grace or
    in a grace of its job's own.
    """

    def __init__(self, rules, nodes, rng):
        self.cluster = Cluster(Scheduler(rules), Settings(grace=GRACE))
        self.rng, self.now = rng, 0.0
        self.grants = []  # (time, job, node)
        self.preemptions = 0
        self._seen, self._exits, self._numbers = set(), [], itertools.count(1)
        for node in nodes:
            self.cluster.set_node(node, usable=True)

    def submit(self, user="ana", **spec):
        spec = JobSpec(command=("true",), **spec)
        job = self.cluster.submit(self.now, next(self._numbers), user, spec)
        self._advance()
        return job.id

    def why(self, job):
        return self.cluster.scheduler.explain(job, self.now)

    def run(self, until):
        while (due := self._next_event()) < until:
            self.now = max(self.now, due)
            if self._exits and self._exits[0][0] <= self.now:
                worker, ending = heapq.heappop(self._exits)[2], Exit(signal=15, signalled=True)
                self.cluster.worker_reported(self.now, worker, None, None, ending)
            self._advance()
        self.now = until

    def _next_event(self):
        return min(self.cluster.next_deadline(), self._exits[0][0] if self._exits else math.inf)

    def _advance(self):
        while True:
            effects = self.cluster.advance(self.now)
            held = [w.allocation for w in effects.workers.values() if w.allocation]
            for allocation in sorted(set(held) - self._seen, key=lambda one: one.serial):
                self._seen.add(allocation)
                self.grants.append((self.now, allocation.job, allocation.node))
            for action in effects.actions:
                if isinstance(action, StartWorker):
                    self.cluster.worker_reported(self.now, action.worker, 1, 1, None)
                elif isinstance(action, StopWorker):
                    job = self.cluster.jobs[action.worker.job]
                    self.preemptions += not job.is_ending
                    is_prompt = job.is_ending and not job.spec.grace
                    longest = 0.1 if is_prompt else action.kill_at - self.now
                    at = self.now + self.rng.uniform(0.01, longest)
                    heapq.heappush(self._exits, (at, self.rng.random(), action.worker))
            if not effects.actions:
                return


def random_cluster(seed, graces):
    rng = random.Random(seed)
    rules = random_policy(rng, random_shape(rng), GRACE)
    leaves = [one.path for one in rules.root.walk() if one.is_leaf]
    nodes = [
        NodeSpec(
            name=f"n{index}",
            resources=Resources.of(rng.choice([2, 4, 4, 6]), 0, rng.choice([0, 2])),
            label=label,
        )
        for index, label in enumerate(["", "", LABEL, ""][: rng.randint(1, 4)])
    ]
    played = PlayedCluster(rules, nodes, rng)
    for _ in range(rng.randint(8, 20)):
        mode, most = rng.choice(list(Mode)), rng.randint(1, 4)
        with contextlib.suppress(JobRejected):
            played.submit(
                rng.choice(USERS),
                queue=rng.choice(leaves),
                mode=mode,
                min_workers=rng.randint(1, most) if mode is Mode.ELASTIC else most,
                max_workers=most,
                nodes=rng.choice([None, rng.randint(1, most)]) if mode is Mode.GANG else None,
                resources=Resources.of(rng.choice([1, 1, 2]), 0, rng.choice([0, 0, 0, 1])),
                node_label=rng.choice([None] * 4 + [LABEL]),
                priority=rng.choice([0, 0, 0, 1]),
                time_limit=rng.choice([None, *[60, 60, 300, rng.uniform(20, 600)] * 5]),
                grace=rng.choice(graces) if graces else None,
            )
        played.run(played.now + rng.choice([0, 0.02, rng.uniform(0, 8)]))
    return played, {node.name: node.label for node in nodes}


def check_estimates(seed, seen, graces=()):
    """Ask about every pending job now and then, play to the end, and return the false answers."""
    (played, labels), answers, wrong = random_cluster(seed, graces), [], []
    for pause in (0, 30, 100, 200):
        played.run(played.now + pause)
        for request, _ in played.cluster.scheduler.waiting():
            answers.append((request, played.why(request.job), len(played.grants)))
    played.run(played.now + 20_000)
    seen["preemptions"] += played.preemptions
    for request, why, position in answers:
        seen["answers"] += 1
        if why.estimated_start is None:
            continue
        seen.update(["estimates", why.reason, request.mode])
        later = played.grants[position:]
        start = next((at for at, job, _ in later if job == request.job), math.inf)
        first = {job for at, job, node in later if at < start - 1 and labels[node] == request.label}
        if start > why.estimated_start:
            wrong.append((seed, request.job, "started at", start, why))
        elif why.reason != "preempting" and not first <= set(why.jobs_ahead):
            wrong.append((seed, request.job, "came after", first, why))
    return wrong


def test_every_estimate_holds_and_names_the_jobs_that_go_first():
    seen = Counter()
    assert [wrong for seed in SEEDS for wrong in check_estimates(seed, seen)] == []
    assert seen["estimates"] > seen["answers"] / 4
    kinds = "resources", "reserved", "queue_maximum", "max_running_jobs", "preempting", *Mode
    assert [kind for kind in (*kinds, "preemptions") if seen[kind] < 3] == []


def test_estimates_hold_among_jobs_that_use_graces_of_their_own():
    seen, graces = Counter(), [None] * 6 + [3, 20]
    assert [wrong for seed in range(48, 60) for wrong in check_estimates(seed, seen, graces)] == []
    assert seen["estimates"] > seen["answers"] / 10


def test_jobs_of_another_queue_that_go_first_are_ahead_and_delay_the_estimate():
    nodes = [NodeSpec(name="n", resources=Resources.of(2))]
    played = PlayedCluster(policy(queue("a", 50), queue("b", 50)), nodes, random.Random(0))
    played.submit(queue="b", time_limit=600)
    others = [played.submit(queue="a", time_limit=3) for _ in range(8)]
    job = played.submit(queue="b", time_limit=3)
    why = played.why(job)
    played.run(100)
    (start,) = [at for at, started, _ in played.grants if started == job]
    assert why.jobs_ahead == others[1:]
    assert 24 < start <= why.estimated_start <= 28


def test_without_time_limits_the_jobs_ahead_are_named_and_no_time_is():
    bench = Bench(policy(queue("a", 75), queue("b", 25)), 4)
    bench.submit("first", "a", 4)
    bench.submit("asked", "b", 4)
    bench.submit("later", "a", 4)
    bench.scheduler.configure(policy(queue("a", 75), queue("b", 25), enabled=False))
    why = bench.why("asked")
    assert (why.jobs_ahead, why.estimated_start) == (["later"], None)


def test_users_whose_order_follows_their_usage_get_no_estimate():
    bench = Bench(policy(queue("a", usage_half_life=60)), 1)
    bench.submit("running", time_limit=60)
    bench.submit("own", time_limit=60)
    assert bench.why("own").estimated_start is not None
    bench.submit("other", user="bo", time_limit=60)
    assert bench.why("own").estimated_start is None


def test_a_job_that_fits_only_on_lent_nodes_is_not_said_to_wait_for_a_lost_one():
    bench = Bench(policy(lent=[LABEL]), 2, (4, 0, LABEL))
    bench.submit("labelled", cpus=2, node_label=LABEL, time_limit=60)
    bench.submit("large", cpus=4)
    why = bench.why("large")
    assert (why.reason, why.estimated_start) == ("resources", bench.now + 60.5)
    assert f"only on the nodes labelled {LABEL!r}" in why.message


def test_a_long_queue_is_played_only_in_part(monkeypatch):
    bench = Bench(policy(), 1)
    for number in range(6000):
        bench.add(str(number), time_limit=10)
    bench.schedule()
    cycles, schedule = [], Scheduler.schedule

    def counting(self, now):
        cycles.append(len(self._state.jobs))
        return schedule(self, now)

    monkeypatch.setattr(Scheduler, "schedule", counting)
    assert bench.why("3").estimated_start == bench.now + 31.5
    last = bench.why("5999")
    assert (last.estimated_start, len(last.jobs_ahead)) == (None, 100)
    assert "At least 5998 jobs are ahead" in last.message.replace(",", "")
    assert len(cycles) < 3000
    assert max(cycles) < 200
