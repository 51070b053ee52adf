"""The scheduler's whole state, and the operations that change it."""

import math
from collections import Counter
from collections.abc import Mapping

from shoal.records.nodes import NodeSpec
from shoal.scheduler.model import Allocation, Request, Turn
from shoal.scheduler.policy import Policy, Queue
from shoal.scheduler.state.node_partition import NodePartition
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import Placement, SchedulerJob, SchedulerNode, SchedulerWorker


class SchedulerState:
    """All nodes, jobs, workers and node partitions, kept consistent with one another."""

    def __init__(self, policy: Policy) -> None:
        self.nodes: dict[str, SchedulerNode] = {}
        self.whole_nodes: dict[str, NodeSpec] = {}  # before external allocations are subtracted
        self.jobs: dict[str, SchedulerJob] = {}
        self.workers: dict[int, SchedulerWorker] = {}
        self.past_use: dict[str, Mapping[str, float]] = {}  # by queue and user
        self.changes = 0  # rises with every event, so that results can be cached until the next
        self.last_end = -math.inf  # an upper bound on the end of every time limit and grace
        self.last_turn: Turn = (0, 0)
        self._serial = 0
        self.apply_policy(policy)

    def apply_policy(self, policy: Policy) -> None:
        """Rebuild the partitions and queues for this policy, keeping every node, job and worker."""
        self.policy = policy
        self.partitions: dict[str, NodePartition] = {}
        self.admitted: Counter[str] = Counter()  # jobs by queue, those below it included
        self.running: Counter[str] = Counter()
        self.queues = self.partition("").queue_states
        self.limits_jobs = any(q.max_running_jobs is not None for q in policy.root.walk())
        for node in self.nodes.values():
            self.partition(node.spec.label).add_node(node)
        for job in self.jobs.values():
            nomination, job.nomination = job.nomination, {}
            self.count(self.admitted, job, job.counts_as)
            self.count(self.running, job, bool(job.workers))
            if job.at_most:
                self.home(job).enqueue(job)
                self.home(job).nominate(job, nomination)

    def partition(self, label: str) -> NodePartition:
        """Return the partition of the nodes with this label, creating it if necessary."""
        if label not in self.partitions:
            self.partitions[label] = NodePartition(label, self.policy, self.past_use)
        return self.partitions[label]

    def home(self, job: SchedulerJob) -> NodePartition:
        """Return the partition of the label that the job asks for."""
        return self.partition(job.request.label)

    def lenders(self, label: str) -> list[NodePartition]:
        """Return the other partitions in which a job that asks for this label may run."""
        return (
            []
            if label
            else [partition for partition in self.partitions.values() if partition.lends]
        )

    def max_grace(self, queue: Queue) -> float:
        """Return the longest grace that a job of this queue may ask for."""
        return self.policy.preemption.grace if queue.max_grace is None else queue.max_grace

    def grace_of(self, request: Request, default: float) -> float:
        """Return the grace that a job asked for, or else `default`, within its queue's bound.

        It is not stored with the job, so that a new policy bounds running jobs too.
        """
        known = self.queues.get(request.queue)  # an ended job's queue may be gone
        queue = known.queue if known else self.policy.root
        if request.grace is not None:
            return min(request.grace, self.max_grace(queue))
        return default if queue.max_grace is None else min(default, queue.max_grace)

    def refresh(self) -> None:
        for partition in self.partitions.values():
            partition.refresh()

    def count(self, counter: Counter[str], job: SchedulerJob, change: int) -> None:
        """Add `change` to the counts of the job's queue and its ancestors."""
        for queue_state in self.queues[job.request.queue].chain:
            counter[queue_state.queue.path] += change

    def full_queue(self, job: SchedulerJob) -> QueueState | None:
        """Return the queue whose `max_running_jobs` keeps this job from starting, or None."""
        if self.limits_jobs and not job.workers:
            for queue_state in self.queues[job.request.queue].chain:
                limit = queue_state.queue.max_running_jobs
                if limit is not None and self.running[queue_state.queue.path] >= limit:
                    return queue_state
        return None

    def ask(self, job: SchedulerJob, at_least: int, at_most: int) -> None:
        """Set how many more workers the job requests. Cancel a nomination outside that range."""
        home = self.home(job)
        if job.at_most:
            home.dequeue(job)
        job.at_least, job.at_most = at_least, at_most
        request = job.request
        spread = request.spread if request.nodes else None
        job.shape = request.resources, at_least, spread, request.node_choice
        if at_most:
            home.enqueue(job)
        else:
            job.last_reservation, job.passed_over = {}, 0
        if job.nomination and not at_least <= sum(job.nomination.values()) <= at_most:
            home.nominate(job, {})

    def grant(self, job: SchedulerJob, places: Placement, now: float) -> list[Allocation]:
        """Allocate workers and their GPUs at `places`. The rest of the request stays pending."""
        granted, choice = [], job.request.node_choice
        rest = job.at_most - sum(places.values())
        self.ask(job, 0, 0)
        for node, count in places.items():
            whole = job.size_on(node) if choice and choice.whole else None
            gpus = (whole or job.request.resources).gpus
            all_gpus = range(node.spec.resources.gpus if gpus else 0)
            idle = [gpu for gpu in all_gpus if gpu not in node.busy_gpus]
            allocations = [
                Allocation(
                    serial=self._serial + 1 + index,
                    job=job.request.job,
                    node=node.spec.name,
                    gpus=tuple(idle[index * gpus : (index + 1) * gpus]),
                    since=now,
                    size=whole,
                )
                for index in range(count)
            ]
            self.add_workers(job, node, allocations)
            granted += allocations
        if rest:
            self.ask(job, 1, rest)
        return granted

    def add_workers(
        self, job: SchedulerJob, node: SchedulerNode, allocations: list[Allocation]
    ) -> None:
        """Record a job's allocations on one node, and charge them to the node and the queue."""
        if not job.workers:
            self.count(self.running, job, 1)
        for allocation in allocations:
            serial, worker = allocation.serial, SchedulerWorker(allocation, job, node)
            self.workers[serial] = job.workers[serial] = node.workers[serial] = worker
            self._serial = max(self._serial, serial)
            node.busy_gpus.update(allocation.gpus)
        self._charge(job, node, allocations, 1)

    def release(
        self, job: SchedulerJob, node: SchedulerNode, allocations: list[Allocation]
    ) -> None:
        """Remove a job's allocations on one node, and free their resources."""
        for allocation in allocations:
            serial = allocation.serial
            self.workers.pop(serial).leaves_by = math.inf  # so that no nomination waits for it
            del job.workers[serial], node.workers[serial]
            node.busy_gpus.difference_update(allocation.gpus)
        if not job.workers:
            self.count(self.running, job, -1)
        self._charge(job, node, allocations, -1).record_release(node)

    def _charge(
        self, job: SchedulerJob, node: SchedulerNode, allocations: list[Allocation], sign: int
    ) -> NodePartition:
        """Add allocations (`sign` 1) to node and queue usage, or subtract them (-1).

        Returns the node's partition.
        """
        size, workers = allocations[0].size_for(job.request), sign * len(allocations)
        partition = self.partitions[node.spec.label]
        node.free, node.free_over_time = node.free.plus(size, -workers), None
        job.changes += 1
        partition.reindex(node)
        partition.leaf(job).charge(job, workers, size)
        partition.is_stale |= not node.usable
        if job.at_most:
            self.home(job).rerank(job)
        return partition
