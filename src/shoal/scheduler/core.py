"""The `Scheduler` class, through which the rest of the program uses this package."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from itertools import groupby
from operator import attrgetter

from msgspec.structs import replace

from shoal.errors import ConfigError, JobRejected
from shoal.records.jobs import JobSpec
from shoal.records.nodes import NodeSpec
from shoal.records.scheduling import QueueStatus, Reservation, Why
from shoal.resources import NOTHING, Resources
from shoal.scheduler.admission import Admission
from shoal.scheduler.allocate.backfill_reservations import BackfillReservation
from shoal.scheduler.allocate.cycle import SchedulingCycle
from shoal.scheduler.allocate.dispatch import dispatch
from shoal.scheduler.demand import total_demand
from shoal.scheduler.forecast import Forecast, Outlook
from shoal.scheduler.model import Allocation, Request, Turn, Victim
from shoal.scheduler.pending_reasons import (
    awaited_partition,
    explain,
    pending_reasons,
    would_be_preempted,
)
from shoal.scheduler.policy import Policy
from shoal.scheduler.preemption import Preemptor
from shoal.scheduler.queue_mapping import find_queues
from shoal.scheduler.queue_status import queue_statuses
from shoal.scheduler.state.copying import copy_state
from shoal.scheduler.state.node_partition import NodePartition
from shoal.scheduler.state.queue_shares import mentioned_labels
from shoal.scheduler.state.records import SchedulerJob, SchedulerNode
from shoal.scheduler.state.scheduler_state import SchedulerState

_ONE_QUEUE = Policy()
_JOB_AND_NODE = attrgetter("job", "node")


class Scheduler:
    """A capacity scheduler with hierarchical queues, backfill and preemption.

    The caller reports changes to nodes, jobs and workers, then calls `schedule` and `preempt` for
    decisions. The scheduler itself starts and stops nothing.
    """

    def __init__(self, policy: Policy = _ONE_QUEUE, *, may_grow: bool = False) -> None:
        """Start with no nodes. With `may_grow`, a job too large for the cluster is not refused."""
        self._state = SchedulerState(policy)
        self._may_grow = may_grow
        self._admission = Admission(self._state)
        self._preemptor = Preemptor(self._state)
        self._changes_scheduled = -1  # the state's count of changes at the last scheduling cycle
        self._now = 0.0
        self._reservations: dict[str, tuple[int, list[BackfillReservation]]] = {}
        self._forecast: Forecast | None = None

    @property
    def policy(self) -> Policy:
        return self._state.policy

    def configure(self, policy: Policy) -> None:
        """Switch to a new policy, or raise ConfigError and keep the old. No worker is stopped."""
        leaves = {queue.path for queue in policy.root.walk() if queue.is_leaf}
        for job in self._state.jobs.values():
            if job.request.queue not in leaves:
                raise _queue_is_gone(job.request)
        without_past_use = (queue.path for queue in policy.root.walk() if not queue.usage_half_life)
        for path in without_past_use:
            self._state.past_use.pop(path, None)
        self._state.apply_policy(policy)
        self._cluster_changed()

    def set_past_use(self, queue: str, use: Mapping[str, float]) -> None:
        """Set each user's past usage of a leaf queue. At equal priority, less usage goes first."""
        self._state.past_use[queue] = dict(use)
        self._state.changes += 1
        for partition in self._state.partitions.values():
            for job in list(partition.queue_states[queue].pending_jobs):
                partition.rerank(job)

    # Nodes

    def set_node(self, spec: NodeSpec, usable: bool, taken: Resources = NOTHING) -> None:
        """Add or update a node. Its workers stay, but none is added unless it is `usable`.

        `taken` is what programs outside the scheduler have allocated. It is subtracted from the
        node, except when judging whether a job could ever fit.
        """
        state = self._state
        state.whole_nodes[spec.name] = spec
        spec = replace(spec, resources=spec.resources.minus(taken))
        if (node := state.nodes.get(spec.name)) is None:
            node = state.nodes[spec.name] = SchedulerNode(spec, usable, spec.resources)
        elif (node.spec, node.usable) == (spec, usable):
            return
        else:
            state.partitions[node.spec.label].remove_node(node)
            node.spec, node.usable, node.free = spec, usable, spec.resources.minus(node.held)
        state.partition(spec.label).add_node(node)
        self._cluster_changed()

    def remove_node(self, name: str) -> None:
        """Remove a node, which must have no workers."""
        if node := self._state.nodes.get(name):
            assert not node.workers, f"node {name} still holds workers"
            self._state.partitions[node.spec.label].remove_node(node)
            del self._state.nodes[name], self._state.whole_nodes[name]
            node.usable = False
            self._cluster_changed()

    def is_usable(self, node: str) -> bool:
        return node in self._state.nodes and self._state.nodes[node].usable

    def total(self) -> Resources:
        """Return the resources that the queues share, summed over all node labels."""
        self._state.refresh()
        return Resources.total_of(partition.total for partition in self._state.partitions.values())

    def held_on(self, node: str) -> Resources:
        """Return the resources allocated to workers on a node."""
        return self._state.nodes[node].held if node in self._state.nodes else Resources()

    # Jobs

    def admit(
        self,
        job: str,
        order: int,
        user: str,
        spec: JobSpec,
        groups: Collection[str] = (),
        is_admin: bool = False,
    ) -> Request:
        """Resolve a job's queue, label and limits, or raise JobRejected or Forbidden.

        The user's primary group comes first in `groups`. An admin may exceed `max_priority`.
        Nothing changes until `add_job`.
        """
        request = self._admission.admit(job, order, user, spec, tuple(groups), is_admin)
        if not self._may_grow and (obstacle := self._admission.obstacle(request)):
            raise JobRejected(obstacle)
        return request

    def may_administer(self, user: str, groups: Collection[str], queue: str) -> bool:
        found = find_queues(self.policy, queue)
        return len(found) == 1 and found[0].admins.allows(user, groups)

    def add_job(self, request: Request, turn: Turn | None = None) -> None:
        """Register an admitted job. It gets no workers until `ask` requests some.

        `turn` is what `send_to_back` last returned for it.
        """
        state = self._state
        if request.queue not in state.queues or not state.queues[request.queue].queue.is_leaf:
            raise _queue_is_gone(request)
        job = state.jobs[request.job] = SchedulerJob(request, turn or (request.order, 0))
        state.last_turn = max(state.last_turn, job.turn)
        state.count(state.admitted, job, 1)

    def remove_job(self, job: str) -> None:
        """Remove a job, which must have no allocations."""
        self.ask(job, 0, 0)
        self.count_as(job, 0)
        del self._state.jobs[job]

    def count_as(self, job: str, jobs: int) -> None:
        """Count a job as this many towards its queue's `max_jobs`, as an array must be."""
        record = self._state.jobs[job]
        self._state.count(self._state.admitted, record, jobs - record.counts_as)
        record.counts_as = jobs

    def ask(self, job: str, at_least: int, at_most: int) -> None:
        """Set how many more workers a job requests. It gets `at_least` of them at once, or none."""
        record, at_least = self._state.jobs[job], min(max(at_least, 1), at_most)
        if record.request.nodes:
            at_least = at_most  # a part of a gang has no spread
        if at_least != record.at_least or at_most != record.at_most:
            self._state.ask(record, at_least, at_most)
            self._state.changes += 1

    def send_to_back(self, job: str) -> Turn:
        """Put a job behind all that have been submitted so far, and return its new turn."""
        state, record = self._state, self._state.jobs[job]
        record.turn = state.last_turn = state.last_turn[0], state.last_turn[1] + 1
        if record.at_most:
            state.home(record).rerank(record)
        state.changes += 1
        return record.turn

    def set_deadline(self, job: str, at: float | None) -> None:
        """Record when a running job's longest run ends, for backfill. None means no limit."""
        record, deadline = self._state.jobs[job], math.inf if at is None else at
        if record.deadline != deadline:
            record.deadline = deadline
            for worker in record.workers.values():
                worker.node.free_over_time = None
            if at is not None:
                self._state.last_end = max(self._state.last_end, at)
            self._state.home(record).leaf(record).is_stalled = False
            self._state.changes += 1

    def set_lossless(self, job: str, lossless: bool) -> None:
        """Record whether an elastic job can at present be suspended without losing work."""
        if self._state.jobs[job].lossless != lossless:
            self._state.jobs[job].lossless = lossless
            self._state.changes += 1

    def set_heeds_notice(self, job: str, heeds: bool) -> None:
        """Record whether a job saves its work when it is given notice, which makes it cheaper."""
        if self._state.jobs[job].heeds_notice != heeds:
            self._state.jobs[job].heeds_notice = heeds
            self._state.changes += 1

    def grace_of(self, request: Request, default: float) -> float:
        """Return a job's seconds from notice to SIGKILL, where others get `default`."""
        return self._state.grace_of(request, default)

    def idle_timeout_of(self, request: Request) -> float | None:
        """Return for how long an unfinished job may use nothing, or None for ever."""
        return self._state.queues[request.queue].queue.idle_timeout

    # Workers

    def restore(self, allocation: Allocation) -> None:
        """Register an allocation that already exists, as after a restart of the controller."""
        state = self._state
        state.add_workers(state.jobs[allocation.job], state.nodes[allocation.node], [allocation])
        state.changes += 1

    def release(self, *allocations: Allocation) -> None:
        """Free the resources of workers that have ended."""
        state = self._state
        for (job, node), together in groupby(allocations, _JOB_AND_NODE):
            state.release(state.jobs[job], state.nodes[node], list(together))
        self._preemptor.forget(allocations)
        state.changes += 1

    def set_leaving(self, allocation: Allocation, for_job: str | None, by: float) -> None:
        """Record that a worker has been told to stop, and will be gone by the time `by`.

        `for_job` is the job for which it is preempted, if any.
        """
        self._preemptor.set_leaving(self._state.workers[allocation.serial], for_job, by)

    # Decisions

    def schedule(self, now: float) -> list[Allocation]:
        """Allocate resources to every pending job that may start, and return the new allocations.

        They are grouped by job, and within a job by node.
        """
        state, self._now = self._state, now
        if self._changes_scheduled == state.changes:
            return []
        state.refresh()
        self._preemptor.review_nominations()
        granted = dispatch(state, now)
        state.changes += bool(granted)
        self._changes_scheduled = state.changes
        return granted

    def preempt(self, now: float) -> list[Victim]:
        """Run a preemption round if one is due, and return the workers newly chosen as victims.

        They count as told to stop from then on; the caller must stop them.
        """
        return self._preemptor.run(now)

    def next_round_at(self) -> float:
        """Return when `preempt` should next be called if nothing changes. It may be in the past."""
        return self._preemptor.next_round_at()

    @property
    def round_effort(self) -> int:
        """The work of the last preemption round, in candidates examined."""
        return self._preemptor.effort

    @property
    def observed(self) -> list[Victim]:
        """The workers that preemption would stop for pending jobs, but for `observe_only`."""
        state = self._state
        return [
            victim
            for victim in self._preemptor.observed
            if victim.allocation.serial in state.workers
            and victim.for_job in state.jobs
            and state.jobs[victim.for_job].at_most
        ]

    # Questions

    def explain(self, job: str, now: float) -> Why:
        """Return why a job is pending, with an estimated start if time limits give one."""
        record = self._state.jobs[job]
        why = explain(
            self._state,
            record,
            self._admission.obstacle(record.request),
            self._reservations_on(awaited_partition(self._state, record)),
            self.observed,
            lambda: self._outlook(record, now),
            now,
        )
        return replace(why, message=why.message + self.would_be_preempted(job))

    def pending_reasons(self) -> dict[str, str]:
        """Return why jobs are pending, as the codes of `explain`. Any other waits its turn."""
        return pending_reasons(self._state, self._admission.obstacle)

    def would_be_preempted(self, job: str) -> str:
        """Return a sentence, after a space, on what `observe_only` spares a job, or else ""."""
        return would_be_preempted(job, self.observed)

    def reservations(self, job: str) -> list[Reservation]:
        """Return the nodes that are reserved for a pending job, by preemption or for backfill."""
        record = self._state.jobs.get(job)
        if record is None or not record.at_most:
            return []
        partitions = [self._state.home(record), *self._state.lenders(record.request.label)]
        held = (
            reservation.places
            for partition in partitions
            for reservation in self._reservations_on(partition)
            if reservation.job is record
        )
        places = record.nomination or next(held, {})
        return [Reservation(node=node.spec.name, workers=count) for node, count in places.items()]

    def queues(self, label: str = "") -> list[QueueStatus]:
        """Return the status of every queue but the root, parents first, for one node label."""
        partition = self._state.partitions.get(label) or NodePartition(label, self.policy, {})
        return queue_statuses(partition, self._state.jobs.values())

    def labels(self) -> list[str]:
        """Return the labels that nodes or the policy use, sorted. "" (no label) comes first."""
        on_nodes = {node.spec.label for node in self._state.nodes.values()}
        return sorted({"", *on_nodes, *mentioned_labels(self.policy)})

    def waiting(self) -> list[tuple[Request, int]]:
        """Return each job that requests more workers, with the most that it could use."""
        return [(job.request, job.at_most) for job in self._state.jobs.values() if job.at_most]

    def demand(self) -> Counter[tuple[Resources, str]]:
        """Return what an autoscaler should find nodes for, counted by size and node label."""
        return total_demand(self._state)

    def _reservations_on(self, partition: NodePartition) -> list[BackfillReservation]:
        """Return the partition's backfill reservations, found by a dry-run cycle and cached."""
        changes, reservations = self._reservations.get(partition.label, (-1, []))
        if changes != self._state.changes:
            self._state.refresh()
            # The order of equally free nodes breaks ties, and a question must not change it.
            order = {amount: dict(nodes) for amount, nodes in partition.by_available.items.items()}
            cycle = SchedulingCycle(self._state, partition, self._now, dry=True).run()
            partition.by_available.items.update(order)
            reservations = cycle.reservations.on_nodes
            self._reservations[partition.label] = self._state.changes, reservations
        return reservations

    def _outlook(self, job: SchedulerJob, now: float) -> Outlook:
        if self._forecast is None or not self._forecast.is_current(now):
            self._forecast = Forecast(self._state, self._copy, now)
        return self._forecast.outlook(job)

    def _copy(self, jobs: list[SchedulerJob]) -> tuple["Scheduler", SchedulerState]:
        """Return a scheduler that carries on from this one with only these jobs, and its state."""
        copy, state = Scheduler(), copy_state(self._state, jobs)
        copy._state, copy._admission = state, Admission(state)
        copy._preemptor = self._preemptor.copy_for(state)
        copy._changes_scheduled = self._changes_scheduled
        return copy, state

    def _cluster_changed(self) -> None:
        self._admission = Admission(self._state)
        self._state.changes += 1


def _queue_is_gone(request: Request) -> ConfigError:
    return ConfigError(
        f"queue {request.queue!r} holds job {request.job}, so it must stay in the config, without "
        "children. Stop the queue, and remove it once its jobs have ended."
    )
