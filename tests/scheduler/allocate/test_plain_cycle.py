"""The scheduling cycle's caches and early exits, checked against a plain cycle that has none.

Before each real cycle, the plain one runs on a copy of the state, and both must make the same
grants. They share the rules (limits, placement, reservations, nominations) and differ only in the
search. The real cycle skips two kinds of reservation that the plain one makes: the last tests
show them, and `known_difference` recognises them in the random runs.
"""

import contextlib
import copy
import random
from collections import Counter

import pytest
from support.policies import LABEL, USERS, random_policy, random_shape
from support.scheduling import Bench, policy, queue

from shoal.errors import JobRejected
from shoal.resources import Resources
from shoal.scheduler.allocate import dispatch
from shoal.scheduler.allocate.backfill_reservations import BackfillReservation
from shoal.scheduler.allocate.cycle import SchedulingCycle
from shoal.scheduler.allocate.placement import place
from shoal.scheduler.allocate.shortcuts import Shortcuts
from shoal.scheduler.state.resource_index import ResourceIndex

SEEDS = range(16)


class PlainCycle(SchedulingCycle):
    """A cycle that tries every pending job of every leaf, from the top, after each grant."""

    def _serve(self, source):
        while any(self._try(job) for job in self._pending_in_order(source)):
            pass

    def _pending_in_order(self, source):
        for queue_state in source.root.walk():
            queue_state._changed_children = set(queue_state.children)  # so all are sorted anew
        return [job for leaf in source.root.pending_leaves() for job in leaf.pending_jobs]

    def _try(self, job):
        partition, reservations = self._partition, self.reservations
        leaf, is_home = partition.leaf(job), job.request.label == partition.label
        if job.nomination or self._state.full_queue(job):
            return False
        if is_home and leaf.user_headroom(job) < job.at_least:
            return False
        if reservations.blocking_maximum(leaf, job):
            return False
        reservations.ignore(reservations.ignored_for(leaf, job))
        places = place(partition.by_available, job, job.at_least)
        if sum(places.values()) >= job.at_least:
            self.granted += self._state.grant(job, places, self._now)
            return True
        if reservations.is_open_to(leaf) and reservations.may_reserve(leaf, job):
            reservations.reserve(leaf, job, places)
        return False


def copy_of(state):
    """Return a deep copy of the scheduler's state that shares its frozen records, for speed."""
    frozen = [
        state.policy,
        state.whole_nodes,
        *state.policy.root.walk(),
        *(job.request for job in state.jobs.values()),
        *(worker.allocation for worker in state.workers.values()),
        *(node.spec for node in state.nodes.values()),
    ]
    return copy.deepcopy(state, {id(record): record for record in frozen})


def known_difference(plain, real):
    """Return the kind of reservation that the plain cycle made and the real one skips, or None."""

    def on_maximums(cycle):
        found = cycle.reservations.on_maximums.values()
        return {(reservation.limit.queue.path, reservation.job.request) for reservation in found}

    reserved = {reservation.job.request for reservation in real.reservations.on_nodes}
    kinds = set()
    for job in (reservation.job for reservation in plain.reservations.on_nodes):
        request = job.request
        kind = request.queue, request.label, request.user, job.shape, request.longest_run
        if request not in reserved and kind in kinds:
            return "second of a class"
        kinds.add(kind)
    return "headroom after a grant" if on_maximums(plain) - on_maximums(real) else None


@pytest.fixture
def timing_is_fixed(monkeypatch):
    """Fix two things that depend on when a cycle first looks at them, which differs between cycles.

    Ties between equally free nodes go to the one indexed first; here they go by name. A
    reservation's due time is computed when it is first read; here, when the reservation is made.
    """
    add, init = ResourceIndex.add, BackfillReservation.__init__

    def add_in_order(self, amount, item):
        add(self, amount, item)
        if not isinstance(item, tuple):
            nodes = sorted(self.items[amount], key=lambda node: node.spec.name)
            self.items[amount] = dict.fromkeys(nodes)

    def init_with_due(self, *args):
        init(self, *args)
        self._due = self.due

    monkeypatch.setattr(ResourceIndex, "add", add_in_order)
    monkeypatch.setattr(BackfillReservation, "__init__", init_with_due)


@pytest.fixture
def seen(monkeypatch, timing_is_fixed):
    """Check every cycle against the plain one, and count what the cycles did."""
    counts = Counter()

    class CheckedCycle(SchedulingCycle):
        def run(self):
            state, partition = copy_of(self._state), self._partition
            plain = PlainCycle(state, state.partitions[partition.label], self._now).run()
            counts["stalled leaves"] += any(q.is_stalled for q in partition.root.walk())
            counts["nominees"] += bool(partition.nominees)
            super().run()
            counts["cycles with grants"] += bool(self.granted)
            counts["reserved nodes"] += bool(self.reservations.on_nodes)
            counts["reserved headroom"] += bool(self.reservations.on_maximums)
            counts["spread reserved"] += any(r.job.spread for r in self.reservations.on_nodes)
            if self.granted != plain.granted:
                difference = known_difference(plain, self)
                assert difference, f"granted {self.granted}, and not {plain.granted}"
                counts["differences"] += 1
                counts[difference] += 1
            return self

        def _start(self, leaf, job):
            ignored = self.reservations.ignored_for(leaf, job)
            has_started = super()._start(leaf, job)
            if has_started:
                counts["spread"] += bool(job.request.nodes)
                counts["lent"] += job.request.label != self._partition.label
                counts["backfilled"] += any(not r.borrows or r.leaf is leaf for r in ignored)
                counts["passed a borrower"] += bool(ignored) and job.request.time_limit is None
            return has_started

    def count(name, label, took_shortcut):
        method = getattr(Shortcuts, name)

        def counting(self, *args):
            result = method(self, *args)
            counts[label] += took_shortcut(result)
            return result

        monkeypatch.setattr(Shortcuts, name, counting)

    count("any_worker_fits", "ended early", lambda fits: not fits)
    count("only_guaranteed_can_start", "skipped borrowers", bool)
    count("shapes_that_may_fit", "filtered jobs", bool)

    monkeypatch.setattr(Resources, "__deepcopy__", lambda self, _: self, raising=False)
    monkeypatch.setattr(dispatch, "SchedulingCycle", CheckedCycle)
    return counts


def run_workload(seed):
    """Submit, end and preempt random jobs on a small cluster that has far too many."""
    rng = random.Random(seed)
    rules = random_policy(rng, random_shape(rng), grace=2.0)
    leaves = [one.path for one in rules.root.walk() if one.is_leaf]
    labels = ["", "", "", LABEL, ""][: rng.randint(3, 5)]
    bench = Bench(rules, *[(rng.choice([4, 4, 6, 8]), rng.choice([0, 2]), x) for x in labels])
    jobs = bench.scheduler._state.jobs
    for step in range(50):
        bench.now += rng.uniform(0, 3)
        for name in [name for name, job in jobs.items() if job.deadline < bench.now + 1]:
            bench.scheduler.release(*bench.held.pop(name))
            bench.scheduler.remove_job(name)
        for index in range(min(rng.randint(1, 4), 22 - len(jobs))):
            add_random_job(rng, bench, f"j{step}.{index}", rng.choice(leaves))
        running = list(bench.schedule())
        if running and rng.random() < 0.5:
            bench.end(rng.choice(running))
        if rng.random() < 0.15:
            victims = bench.preempt()
            bench.schedule()
            bench.leave(victims)


def add_random_job(rng, bench, name, leaf):
    most = rng.randint(1, 4)
    workers, nodes = rng.choice([most, most, [most], (1, most)]), None
    if rng.random() < 0.2:
        nodes = rng.randint(1, 3)
        workers = nodes + rng.randint(0, 3)
    with contextlib.suppress(JobRejected):
        bench.add(
            name,
            leaf,
            workers,
            nodes=nodes,
            cpus=rng.choice([1, 1, 2, 3]),
            gpus=rng.choice([0, 0, 0, 1]),
            user=rng.choice(USERS),
            priority=rng.choice([0, 0, 1]),
            time_limit=rng.choice([None, 5, 20, 60]),
            grace=rng.choice([None, None, None, 2, 15]),
            node_label=rng.choice([None] * 5 + [LABEL]),
        )


def test_the_shortcuts_change_no_grant_but_through_the_known_differences(seen):
    for seed in SEEDS:
        run_workload(seed)
    assert seen["differences"] <= seen["cycles with grants"] / 30
    shortcuts = "ended early", "skipped borrowers", "filtered jobs", "stalled leaves"
    rules = "reserved nodes", "reserved headroom", "backfilled", "passed a borrower"
    others = "lent", "nominees", "spread", "spread reserved"
    assert [name for name in (*shortcuts, *rules, *others) if seen[name] < 5] == []


def second_of_a_class():
    """Of two identical blocked jobs only the first reserves, so a later job takes the last CPU."""
    bench = Bench(policy(), (4, 2, ""))
    bench.submit("running", n=2, gpus=1)
    bench.add("first", gpus=1)
    bench.add("second", gpus=1)
    return bench.submit("small")


def before_lending():
    """A labelled job of which no worker fits reserves its nodes, so they are not lent meanwhile."""
    bench = Bench(policy(lent=[LABEL]), (4, 0, LABEL))
    bench.submit("running", cpus=2, node_label=LABEL)
    bench.add("large", cpus=4, node_label=LABEL)
    return bench.submit("small")


def headroom():
    """Behind its leaf's two reservations, a job that fits on no node still reserves headroom."""
    bench = Bench(policy(queue("a", 50, most=50), queue("b", 50)), (12, 2, ""))
    bench.submit("gpus", "b", 2, gpus=1)
    bench.submit("running", cpus=2)
    bench.add("first", gpus=1)
    bench.add("second", gpus=1, user="bo")
    bench.add("large", cpus=5, gpus=1)
    return bench.submit("small")


def headroom_after_a_grant():
    """A job whose headroom a later job takes reserves what is left only in the next cycle."""
    bench = Bench(policy(queue("a", 50, most=50), queue("b", 50)), (12, 2, ""))
    bench.submit("gpus", "b", 2, gpus=1)
    bench.add("large", cpus=3, gpus=1)
    bench.add("other", cpus=4)
    return bench.submit("small")


@pytest.mark.parametrize("scenario", [before_lending, headroom])
def test_a_small_job_does_not_take_what_a_blocked_one_waits_for(scenario, seen):
    assert "small" not in scenario()
    assert not seen["differences"]


@pytest.mark.parametrize("scenario", [second_of_a_class, headroom_after_a_grant])
def test_a_small_job_starts_where_the_plain_cycle_would_have_reserved(scenario, seen):
    assert "small" in scenario()
    assert seen["differences"] == seen[scenario.__name__.replace("_", " ")] == 1
