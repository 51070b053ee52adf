"""The scheduler as its callers see it. Tell it what happened, then ask what follows."""

import math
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
from shoal.scheduler.model import Allocation, Request, Victim
from shoal.scheduler.pending_reasons import explain
from shoal.scheduler.policy import Policy
from shoal.scheduler.preemption import Preemptor
from shoal.scheduler.queue_mapping import find_queues
from shoal.scheduler.queue_status import queue_statuses
from shoal.scheduler.state.node_partition import NodePartition
from shoal.scheduler.state.queue_shares import mentioned_labels
from shoal.scheduler.state.records import SchedulerJob, SchedulerNode
from shoal.scheduler.state.scheduler_state import SchedulerState

_ONE_QUEUE = Policy()
_JOB_AND_NODE = attrgetter("job", "node")


class Scheduler:
    def __init__(self, policy: Policy = _ONE_QUEUE, *, may_grow: bool = False) -> None:
        """If the cluster `may_grow`, a job that fits none of its nodes waits and is not refused."""
        self._state = SchedulerState(policy)
        self._may_grow = may_grow
        self._admission = Admission(self._state)
        self._preemptor = Preemptor(self._state)
        self._served = -1  # the count of changes at the last pass
        self._now = 0.0
        self._holds: dict[str, tuple[int, list[BackfillReservation]]] = {}

    @property
    def policy(self) -> Policy:
        return self._state.policy

    def configure(self, policy: Policy) -> None:
        """Follow a new policy, or raise ConfigError and keep the old. No worker is stopped."""
        leaves = {queue.path for queue in policy.root.walk() if queue.is_leaf}
        for job in self._state.jobs.values():
            if job.request.queue not in leaves:
                raise _queue_is_gone(job.request)
        forgetful = (queue.path for queue in policy.root.walk() if not queue.usage_half_life)
        for path in forgetful:
            self._state.past_use.pop(path, None)
        self._state.open(policy)
        self._cluster_changed()

    def set_past_use(self, queue: str, use: Mapping[str, float]) -> None:
        """Among a leaf's jobs of equal priority, serve the users with less past use first."""
        self._state.past_use[queue] = dict(use)
        self._state.changes += 1
        for partition in self._state.partitions.values():
            for job in list(partition.queue_states[queue].pending_jobs):
                partition.rerank(job)

    # Nodes

    def set_node(self, spec: NodeSpec, usable: bool, taken: Resources = NOTHING) -> None:
        """Add or change a node. Its workers stay; nothing new goes on one that is not `usable`.

        What other programs have `taken` counts as not there, except to judge what could ever fit.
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
        """Forget a node that holds no workers."""
        if node := self._state.nodes.get(name):
            assert not node.workers, f"node {name} still holds workers"
            self._state.partitions[node.spec.label].remove_node(node)
            del self._state.nodes[name], self._state.whole_nodes[name]
            node.usable = False
            self._cluster_changed()

    def is_usable(self, node: str) -> bool:
        return node in self._state.nodes and self._state.nodes[node].usable

    def total(self) -> Resources:
        """What the queues share, over all labels."""
        self._state.refresh()
        return Resources.total_of(partition.total for partition in self._state.partitions.values())

    def held_on(self, node: str) -> Resources:
        return self._state.nodes[node].held if node in self._state.nodes else Resources()

    # Jobs

    def admit(
        self, job: str, order: int, user: str, spec: JobSpec, groups: Collection[str] = ()
    ) -> Request:
        """Settle a job's queue, label and limits, or raise JobRejected or Forbidden.

        The user's primary group comes first in `groups`. Nothing changes until `add_job`.
        """
        request = self._admission.admit(job, order, user, spec, tuple(groups))
        if not self._may_grow and (obstacle := self._admission.obstacle(request)):
            raise JobRejected(obstacle)
        return request

    def may_administer(self, user: str, groups: Collection[str], queue: str) -> bool:
        found = find_queues(self.policy, queue)
        return len(found) == 1 and found[0].admins.allows(user, groups)

    def add_job(self, request: Request) -> None:
        state = self._state
        if request.queue not in state.queues or not state.queues[request.queue].queue.is_leaf:
            raise _queue_is_gone(request)
        job = state.jobs[request.job] = SchedulerJob(request)
        state.count(state.admitted, job, 1)

    def remove_job(self, job: str) -> None:
        """Forget a job that holds no room."""
        self.ask(job, 0, 0)
        self._state.count(self._state.admitted, self._state.jobs.pop(job), -1)

    def ask(self, job: str, at_least: int, at_most: int) -> None:
        """Replace a job's wish for more workers. It gets `at_least` of them at once, or none."""
        asker, at_least = self._state.jobs[job], min(max(at_least, 1), at_most)
        if at_least != asker.at_least or at_most != asker.at_most:
            self._state.ask(asker, at_least, at_most)
            self._state.changes += 1

    def set_deadline(self, job: str, at: float | None) -> None:
        """Say when a running job's time limit ends."""
        runner, deadline = self._state.jobs[job], math.inf if at is None else at
        if runner.deadline != deadline:
            runner.deadline = deadline
            for worker in runner.workers.values():
                worker.node.outlook = None
            if at is not None:
                self._state.last_end = max(self._state.last_end, at)
            self._state.home(runner).leaf(runner).is_stalled = False
            self._state.changes += 1

    def set_lossless(self, job: str, lossless: bool) -> None:
        """Say whether an elastic job could now be suspended without losing work."""
        if self._state.jobs[job].lossless != lossless:
            self._state.jobs[job].lossless = lossless
            self._state.changes += 1

    # Workers

    def restore(self, allocation: Allocation) -> None:
        """Account for room that is held already."""
        state = self._state
        state.hold(state.jobs[allocation.job], state.nodes[allocation.node], [allocation])
        state.changes += 1

    def release(self, *allocations: Allocation) -> None:
        state = self._state
        for (job, node), together in groupby(allocations, _JOB_AND_NODE):
            state.release(state.jobs[job], state.nodes[node], list(together))
        self._preemptor.forget(allocations)
        state.changes += 1

    def set_leaving(self, allocation: Allocation, for_job: str | None, by: float) -> None:
        """Say that a worker has been told to stop, and will be gone by `by`."""
        self._preemptor.set_leaving(self._state.workers[allocation.serial], for_job, by)

    # Decisions

    def schedule(self, now: float) -> list[Allocation]:
        """Grant what may start. Each job's allocations come together, grouped by node."""
        state, self._now = self._state, now
        if self._served == state.changes:
            return []
        state.refresh()
        self._preemptor.review_nominations()
        granted = dispatch(state, now)
        state.changes += bool(granted)
        self._served = state.changes
        return granted

    def preempt(self, now: float) -> list[Victim]:
        """If a round is due, the workers that must newly give way. They count as leaving."""
        return self._preemptor.run(now)

    def next_round_at(self) -> float:
        """When `preempt` is next worth calling, if nothing happens before. It may be past."""
        return self._preemptor.next_round_at()

    @property
    def observed(self) -> list[Victim]:
        """What the last round would have stopped, if it was only to observe."""
        return self._preemptor.observed

    # Questions

    def explain(self, job: str, now: float) -> Why:
        waiter = self._state.jobs[job]
        holds = self._holds_on(self._state.home(waiter))
        return explain(self._state, waiter, self._admission.obstacle(waiter.request), holds, now)

    def reservations(self, job: str) -> list[Reservation]:
        waiter = self._state.jobs.get(job)
        if waiter is None or not waiter.at_most:
            return []
        partitions = [self._state.home(waiter), *self._state.lenders(waiter.request.label)]
        held = (
            h.places
            for partition in partitions
            for h in self._holds_on(partition)
            if h.job is waiter
        )
        places = waiter.nomination or next(held, {})
        return [Reservation(node=node.spec.name, workers=count) for node, count in places.items()]

    def queues(self, label: str = "") -> list[QueueStatus]:
        """Every queue but the root, parents first, on the nodes with this label."""
        return queue_statuses(
            self._state.partitions.get(label) or NodePartition(label, self.policy, {})
        )

    def labels(self) -> list[str]:
        """Those of the nodes and of the policy, sorted, with "" for no label first."""
        on_nodes = {node.spec.label for node in self._state.nodes.values()}
        return sorted({"", *on_nodes, *mentioned_labels(self.policy)})

    def waiting(self) -> list[tuple[Request, int]]:
        """Each job that wants more workers, with the most that it could use."""
        return [(job.request, job.at_most) for job in self._state.jobs.values() if job.at_most]

    def _holds_on(self, partition: NodePartition) -> list[BackfillReservation]:
        changes, holds = self._holds.get(partition.label, (-1, []))
        if changes != self._state.changes:
            self._state.refresh()
            holds = (
                SchedulingCycle(self._state, partition, self._now, dry=True).run().holds.on_nodes
            )
            self._holds[partition.label] = self._state.changes, holds
        return holds

    def _cluster_changed(self) -> None:
        self._admission = Admission(self._state)
        self._state.changes += 1


def _queue_is_gone(request: Request) -> ConfigError:
    return ConfigError(
        f"queue {request.queue!r} holds job {request.job}, so it must stay in the config, without "
        "children. Stop the queue, and remove it once its jobs have ended."
    )
