"""The invariants of the job state machine, checked after every step of a simulated cluster."""

from collections import Counter, defaultdict
from itertools import groupby

from msgspec.structs import replace
from support.policies import maximums
from support.waiting_rules import WaitingRules

from shoal.lifecycle.losses import MAX_NODE_LOSSES
from shoal.records.arrays import base_id, element_id, parse_array
from shoal.records.jobs import JobState, Mode, WorkerId
from shoal.resources import Resources

FINAL_EVENTS = {"job_succeeded", "job_failed", "job_cancelled"}


class Checker:
    """Checks the controller's decisions against what the simulated processes really did."""

    def __init__(self, simulation):
        self.sim = simulation
        self.events = defaultdict(list)  # by job
        self.seen = Counter()
        self.cancelled = set()
        self._ended = set()  # workers whose end is on record
        self._lost = set()  # those of them that may yet turn out to have succeeded
        self._losses = Counter()  # by job
        self._failures = Counter()  # by job and slot
        self._generations = {}  # by job: the latest number, and its members
        self._allocations = set()
        self._waiting = WaitingRules(self.seen)

    def check(self, effects):
        for event in effects.events:
            self._waiting.note(effects.jobs[event.job], event)
            self._check_event(effects.jobs[event.job], event)
        for job in effects.jobs.values():
            self._check_generation(job)
            self._check_size(job)
            self._check_spread(job)
            self._check_restarts(job)
        if effects.jobs:
            self._check_allocations()
            self._check_grants()
            self._check_arrays()
            self._waiting.check(self.sim.cluster)

    def check_launch(self, worker):
        assert worker not in self.sim.processes, "one attempt was started twice"
        job = self.sim.cluster.jobs[worker.job]
        assert self._failures[job.id, worker.slot] <= job.spec.max_restarts, "a restart too many"
        others = [p.id for p in self._counted_processes() if p.id.job == job.id]
        assert all(other.slot != worker.slot for other in others), "a slot runs twice"
        if job.spec.mode is Mode.GANG and worker.slot == 0:
            assert not others, "two attempts of a gang run at once"

    def check_stale_worker(self, process):
        self.seen["stale worker"] += 1
        assert not self.sim.cluster.from_workers.accepts_checkpoint(
            process.id, process.calls_finished, 99, True
        )

    def check_stored(self, stored):
        """Check that the jobs in the database equal those in memory, apart from progress."""

        def stored_part(job):
            group = replace(job.group, failed_syncs=0)
            record = replace(
                job,
                # An element that ran while its array moved keeps its queue in its request alone.
                spec=job.spec if job.id == base_id(job.id) else replace(job.spec, queue=None),
                progress=None,
                group=group,
                recovery_stats=replace(job.recovery_stats, finished=0),
            )
            return record, job.holding, job.succeeded, sorted(job.vacated)

        remembered = {job.id: stored_part(job) for job in self.sim.cluster.jobs.values()}
        assert {job.id: stored_part(job) for job in stored} == remembered

    def check_answers(self, scheduler):
        for job in self.sim.cluster.jobs.values():
            why = scheduler.explain(job.id, self.sim.now)
            self.seen["why", why.reason] += 1
            assert why.reason != "turn", f"job {job.id} waits for no reason"
            assert job.id not in why.jobs_ahead
            assert why.estimated_start is None or why.estimated_start >= self.sim.now
            assert all(r.workers > 0 for r in scheduler.reservations(job.id))
        for label in scheduler.labels():
            for queue in scheduler.queues(label):
                assert queue.held == self._held(label, queue.name)

    def _counted_processes(self):
        """Return the running processes, except those written off with a lost node."""
        running = (p for node in self.sim.nodes.values() for p in node.running.values())
        return [process for process in running if process.id not in self._ended]

    def _check_event(self, job, event):
        earlier = self.events[job.id]
        assert event.seq == len(earlier) + 1
        assert not earlier or earlier[-1].type not in FINAL_EVENTS, "an event follows the last"
        earlier.append(event)
        self.seen[event.type] += 1
        if event.type == "job_requeued" and "time limit" in event.reason:
            self.seen["requeued at its limit"] += 1
            assert job.spec.on_time_limit == "requeue"
        if event.worker is not None:
            self._check_worker_event(WorkerId(job.id, event.worker, event.attempt), event)
        elif event.type in FINAL_EVENTS:
            self.seen[job.spec.mode, event.type] += 1
            assert event.type == f"job_{job.state}"
            assert not job.holding
            assert all(process.id.job != job.id for process in self._counted_processes())
            self._check_outcome(job)

    def _check_worker_event(self, worker, event):
        if event.type == "worker_succeeded" and worker in self._lost:
            self._lost.remove(worker)
            self.seen["late success"] += 1
            later = replace(worker, attempt=worker.attempt + 1)
            assert later not in self.sim.processes, "a worker that was replaced counts"
        else:
            assert worker not in self._ended, "a worker was heard of after its end"
        if event.type == "worker_lost":
            self._lost.add(worker)
            self._losses[worker.job] += 1
        if event.type == "worker_started":
            return
        self._ended.add(worker)
        process = self.sim.processes.get(worker)
        if process is not None and process.exit is None:
            assert process.node.lost, "a worker that runs on a live node was written off"
        if event.type == "worker_succeeded":
            assert process.exit.code == 0
            assert process.calls_finished == self.sim.calls[worker.job]
        if event.type == "worker_failed" and not process.gave_up:
            assert not process.exit.signalled, "a worker is blamed for being stopped"
            assert not process.exit.lost, "a worker is blamed for its node"
            self._failures[worker.job, worker.slot] += 1

    def _check_outcome(self, job):
        processes = [p for p in self.sim.processes.values() if p.id.job == job.id]
        out_of_restarts = any(
            self._failures[job.id, slot] > job.spec.max_restarts for slot in job.workers
        )
        if job.array is not None:
            self._check_array_outcome(job)
        elif job.state is JobState.CANCELLED:
            is_in_vain = False in self._waiting.verdicts(job)
            self.seen["waited in vain"] += is_in_vain
            assert is_in_vain or not self.cancelled.isdisjoint((job.id, base_id(job.id)))
        elif job.state is JobState.FAILED:
            limit = job.spec.time_limit
            is_fatal = limit is not None and job.spec.on_time_limit == "fail"
            timed_out = is_fatal and job.finished_at >= job.started_at + limit
            self.seen["time limit"] += "time limit" in job.reason
            assert (
                out_of_restarts
                or timed_out
                or self._losses[job.id] >= MAX_NODE_LOSSES
                or any(p.gave_up or (p.exit and p.exit.never_started) for p in processes)
                or any(p.presence.stuck for p in processes)
            ), f"job {job.id} failed without cause: {job.reason}"
        else:
            latest = {process.id.slot: process for process in processes}
            finished = {slot for slot, p in latest.items() if p.exit and p.exit.code == 0}
            assert not out_of_restarts
            assert len(job.group.leaders) == self.sim.calls[job.id]
            assert finished >= set(job.group.leaders), "a leader has not exited 0"
            if job.spec.mode is not Mode.ELASTIC:
                assert len(finished) == job.spec.max_workers
            elif not job.group.leaders:
                assert len(finished) >= job.spec.min_workers

    def _check_array_outcome(self, job):
        self.seen["array", job.state] += 1
        elements = [element_id(job.id, index) for index in parse_array(job.spec.array).indices]
        endings = [self.events[one][-1].type for one in elements if one in self.events]
        assert FINAL_EVENTS.issuperset(endings), "an array ended before its elements"
        if job.id not in self.cancelled and False not in self._waiting.verdicts(job):
            assert len(endings) == len(elements), "an element was left out"
            assert (job.state is JobState.SUCCEEDED) == (set(endings) == {"job_succeeded"})

    def _check_arrays(self):
        jobs = self.sim.cluster.jobs
        running = Counter(base_id(job.id) for job in jobs.values() if job.holding)
        for name, count in running.items():
            if (text := jobs[name].spec.array) and (limit := parse_array(text).limit):
                assert not jobs[name].holding, "an array runs workers of its own"
                assert count <= limit, "an array runs more elements than it may"
                self.seen["array at its limit"] += count == limit

    def _check_spread(self, job):
        if (nodes := job.spec.nodes) and job.holding:
            by_rank = [worker.node for _, worker in sorted(job.holding.items())]
            counts = [len(list(run)) for _, run in groupby(by_rank)]
            assert counts == [len(by_rank[first::nodes]) for first in range(nodes)]
            assert len(set(by_rank)) == nodes, "a node's ranks are not consecutive"
            self.seen["spread"] += nodes > 1

    def _check_generation(self, job):
        group = job.group
        number, members = self._generations.get(job.id, (0, ()))
        assert number <= group.generation >= group.broken
        for member in members:
            worker = WorkerId(job.id, member.slot, member.attempt)
            if worker in self._ended and not self.sim.processes[worker].presence.left:
                assert group.broken >= number, "survivors are left waiting for a dead member"
        if group.generation == number:
            assert group.members in (members, ()), "a generation changed its members"
        elif group.members:
            self.seen["generation"] += 1
            assert len(group.members) >= job.needed
        if group.broken < group.generation:
            for member in group.members:
                assert self.sim.cluster.find(WorkerId(job.id, member.slot, member.attempt))
        self._generations[job.id] = group.generation, group.members

    def _check_size(self, job):
        assert len(job.workers) <= job.spec.max_workers
        if job.spec.mode is Mode.GANG:
            assert len(job.holding) in (0, job.spec.max_workers), "part of a gang is allocated"
        if job.state is JobState.QUEUED:
            assert not job.holding

    def _check_restarts(self, job):
        for slot, worker in job.workers.items():
            assert worker.failures == self._failures[job.id, slot]

    def _check_allocations(self):
        allocated, gpus = defaultdict(Resources), defaultdict(list)
        for job in self.sim.cluster.jobs.values():
            for worker in job.holding.values():
                allocated[worker.node] = allocated[worker.node].plus(job.spec.resources)
                gpus[worker.node] += worker.allocation.gpus
                assert len(worker.allocation.gpus) == job.spec.resources.gpus
        for name, node in self.sim.nodes.items():
            assert allocated[name].fits_in(node.spec.resources), f"{name} is over-allocated"
            assert len(set(gpus[name])) == len(gpus[name]), f"a GPU of {name} is allocated twice"
        for process in self._counted_processes():
            found = self.sim.cluster.find(process.id)
            assert found, "a process runs without an allocation"
            assert found[1].node == process.node.spec.name

    def _check_grants(self):
        """Check each new allocation against its node's label and its queue's maximum.

        A reload or a lost node can leave a queue above its maximum, but no new allocation may.
        """
        earlier, self._allocations = self._allocations, set()
        for job in self.sim.cluster.jobs.values():
            held = {worker.allocation for worker in job.holding.values()}
            self._allocations |= held
            for name in {allocation.node for allocation in held - earlier}:
                self._check_grant(job.request, self.sim.nodes[name])

    def _check_grant(self, request, node):
        policy, label = self.sim.policy, node.spec.label
        limits = dict(maximums(policy.root, label))
        assert node.is_usable, "a worker was placed on a node that is not usable"
        if label == request.label:
            assert request.queue in limits, "a queue uses a label that it may not"
        else:
            assert not request.label, "a job runs without the label that it asked for"
            assert label in policy.non_exclusive_labels, "an exclusive label was lent"
            self.seen["lent"] += 1
        total = Resources()
        for other in self.sim.nodes.values():
            if other.spec.label == label:
                held = self.sim.cluster.scheduler.held_on(other.spec.name)
                total = total.plus(other.spec.resources if other.is_usable else held)
        for path, fraction in limits.items():
            if f"{request.queue}.".startswith(f"{path}."):
                amounts = zip(request.resources, self._held(label, path), total, strict=True)
                for asked, held, whole in amounts:
                    assert not asked or held <= (fraction + 0.005) * whole, f"{path} is over"

    def _held(self, label, path):
        held = Resources()
        for job in self.sim.cluster.jobs.values():
            if f"{job.request.queue}.".startswith(f"{path}."):
                count = sum(
                    self.sim.nodes[w.node].spec.label == label for w in job.holding.values()
                )
                held = held.plus(job.spec.resources.times(count))
        return held
