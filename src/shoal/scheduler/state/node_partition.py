"""A node partition: the nodes with one label, the queues' usage of them, and their pending jobs."""

import math
from collections.abc import Mapping

from shoal.resources import NOTHING, Resources
from shoal.scheduler.policy import Policy
from shoal.scheduler.state.pending_jobs import sort_key
from shoal.scheduler.state.queue_shares import resolve_shares
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import Placement, SchedulerJob, SchedulerNode, Shape
from shoal.scheduler.state.resource_index import ResourceIndex

_RECENT_NODES = 3
_CACHE_SIZE = 1024


class NodePartition:
    """The scheduler's state for the nodes with one label. "" is the unlabelled partition.

    If the label is non-exclusive, the partition `lends` idle nodes to jobs that ask for no label.
    """

    def __init__(self, label: str, policy: Policy, past_use: Mapping[str, Mapping[str, float]]):
        self.label, self.policy, self._past_use = label, policy, past_use
        self.lends = bool(label) and label in policy.non_exclusive_labels
        self.root = QueueState(policy.root, None)
        self.queue_states = {
            queue_state.queue.path: queue_state for queue_state in self.root.walk()
        }
        self.nodes: dict[str, SchedulerNode] = {}
        # The nodes on which something could start.
        self.by_available: ResourceIndex[SchedulerNode] = ResourceIndex()
        # For each pending worker size, the shapes in which jobs need it.
        self.sizes: ResourceIndex[Shape] = ResourceIndex()
        self._shapes: dict[Shape, int] = {}
        self.shortest_time_limit = math.inf  # a lower bound on pending jobs' time limits
        self.nominees: dict[SchedulerJob, None] = {}
        self.recently_released: dict[SchedulerNode, None] = {}  # where workers last ended
        self.total = NOTHING  # of the usable nodes, and what is still held on the others
        self.is_stale = True  # the nodes have changed since the queues' shares were computed
        self._least_sizes: list[Resources] | None = None
        # For a free amount, each pending worker size that fits in it, and how many times.
        self._fit_cache: dict[Resources, list[tuple[Resources, int]]] = {}
        self._capacities: dict[Shape, int] = {}

    def leaf(self, job: SchedulerJob) -> QueueState:
        return self.queue_states[job.request.queue]

    # Nodes

    def add_node(self, node: SchedulerNode) -> None:
        """Add a node, and charge any workers that it has to their queues."""
        self.nodes[node.spec.name], self.is_stale = node, True
        node.available = node.reserved = NOTHING
        node.free_over_time = None
        self.reindex(node)
        for worker in node.workers.values():
            worker.job.changes += 1
            self.leaf(worker.job).charge(worker.job, 1, worker.size)

    def remove_node(self, node: SchedulerNode) -> None:
        """Remove a node, uncharge its workers, and cancel the nominations that include it."""
        for job in [job for job in self.nominees if node in job.nomination]:
            self.nominate(job, {})
        for worker in node.workers.values():
            self.leaf(worker.job).charge(worker.job, -1, worker.size)
        if node.available.millicpus:
            self.by_available.remove(node.available, node)
        del self.nodes[node.spec.name]
        self.recently_released.pop(node, None)
        self.is_stale = True

    def reindex(self, node: SchedulerNode) -> None:
        """Recompute what is available on a node, and update its entry in `by_available`."""
        if node.available.millicpus:
            self.by_available.remove(node.available, node)
        free, reserved = node.free, node.reserved
        if not node.usable or free.millicpus <= reserved.millicpus:
            node.available = NOTHING
            return
        if reserved.millicpus:
            free = free.minus(reserved)
        node.available = free = free.at_least_zero()
        self.by_available.add(free, node)

    def record_release(self, node: SchedulerNode) -> None:
        """Remember that a worker ended on this node, so that reservations consider moving to it."""
        self.recently_released.pop(node, None)
        self.recently_released[node] = None
        if len(self.recently_released) > _RECENT_NODES:
            del self.recently_released[next(iter(self.recently_released))]

    def refresh(self) -> None:
        """Recompute the total and every queue's guarantee and maximum, if nodes have changed."""
        if not self.is_stale:
            return
        self.is_stale, self._capacities = False, {}
        amounts = [n.spec.resources if n.usable else n.held for n in self.nodes.values()]
        self.total = Resources.total_of(amounts)
        for path, share in resolve_shares(self.policy, self.label, self.total).items():
            self.queue_states[path].resize(share, self.total)
        for queue_state in self.queue_states.values():
            for job in queue_state.jobs:
                if job.at_most and job.request.label == self.label:
                    self.rerank(job)

    def capacity(self, job: SchedulerJob) -> int:
        """Return how many of the job's workers would fit on the usable nodes if they were empty."""
        key = job.request.resources, 0, job.shape[2], job.shape[3]
        if (capacity := self._capacities.get(key)) is None:
            room = job.room((n, n.spec.resources) for n in self.nodes.values() if n.usable)
            capacity = self._capacities[key] = job.placeable(room)
        return capacity

    # Reservations and nominations

    def change_reserved(self, *changes: tuple[SchedulerJob, Placement, int]) -> None:
        """Reserve or unreserve resources on nodes.

        Each change is a job, the number of its workers on each node, and 1 to reserve or -1 to
        unreserve.
        """
        # In the order of their last change, which breaks ties in placement.
        touched: dict[SchedulerNode, None] = {}
        for job, places, sign in changes:
            size, choice = job.request.resources, job.request.node_choice
            for node, count in places.items():
                if choice:
                    size = job.size_on(node)
                reserved, more = node.reserved, sign * count
                if reserved is NOTHING:
                    node.reserved = size.times(more)
                else:
                    node.reserved = (
                        reserved.plus(size, more)
                        if reserved.millicpus + more * size.millicpus
                        else NOTHING
                    )
                touched[node] = touched.pop(node, None)
        for node in touched:
            if node.available.millicpus or node.free.millicpus > node.reserved.millicpus:
                self.reindex(node)

    def nominate(self, job: SchedulerJob, places: Placement) -> None:
        """Reserve `places` for a preempting job, and charge them to its queue.

        They replace any earlier nomination of the job, so an empty `places` cancels it.
        """
        self.change_reserved((job, job.nomination, -1), (job, places, 1))
        self.leaf(job).charge(job, sum(places.values()) - sum(job.nomination.values()))
        job.nomination = places
        if places:
            self.nominees[job] = None
        else:
            self.nominees.pop(job, None)

    # Pending jobs

    def enqueue(self, job: SchedulerJob) -> None:
        """Add a job to its leaf queue's pending jobs."""
        leaf, size = self.leaf(job), job.request.resources
        self._insert_pending(leaf, job)
        leaf.wanted = leaf.wanted.plus(size, job.at_most)
        leaf.pending_by_user[job.request.user] += 1
        leaf.is_stalled = False
        for queue_state in leaf.chain:
            queue_state.pending_count += 1
        self._shapes[job.shape] = alike = self._shapes.get(job.shape, 0) + 1
        if alike == 1:
            if size not in self.sizes.items:
                self._least_sizes, self._fit_cache = None, {}
            self.sizes.add(size, job.shape)

    def dequeue(self, job: SchedulerJob) -> None:
        """Remove a job from its leaf queue's pending jobs."""
        leaf, size, user = self.leaf(job), job.request.resources, job.request.user
        leaf.pending_jobs.remove(job)
        leaf.wanted = leaf.wanted.plus(size, -job.at_most)
        leaf.pending_by_user[user] -= 1
        if not leaf.pending_by_user[user]:
            del leaf.pending_by_user[user]
        leaf.is_stalled = False
        for queue_state in leaf.chain:
            queue_state.pending_count -= 1
        self._shapes[job.shape] = alike = self._shapes[job.shape] - 1
        if not alike:
            del self._shapes[job.shape]
            self.sizes.remove(size, job.shape)
            if size not in self.sizes.items:
                self._least_sizes, self._fit_cache = None, {}

    def rerank(self, job: SchedulerJob) -> None:
        """Recompute a pending job's position in its queue, after its share or usage changed."""
        leaf = self.leaf(job)
        leaf.pending_jobs.remove(job)
        self._insert_pending(leaf, job)
        leaf.is_stalled = False

    def least_sizes(self) -> list[Resources]:
        """Return the minimal pending worker sizes. If none of them fits, no worker does."""
        if self._least_sizes is None:
            self._least_sizes = self.sizes.least()
        return self._least_sizes

    def shapes_that_fit(self, by_available: ResourceIndex[SchedulerNode]) -> set[Shape]:
        """Return the pending shapes whose workers fit on the indexed nodes, wherever that is."""
        fits: dict[Resources, int] = {}
        for available, nodes in by_available.items.items():
            if (counts_by_size := self._fit_cache.get(available)) is None:
                if len(self._fit_cache) >= _CACHE_SIZE:
                    self._fit_cache.clear()
                counts_by_size = [
                    (size, size.count_in(available)) for size in self.sizes.within(available)
                ]
                self._fit_cache[available] = counts_by_size
            for size, count in counts_by_size:
                fits[size] = fits.get(size, 0) + count * len(nodes)
        shapes = self.sizes.items
        return {shape for size, most in fits.items() for shape in shapes[size] if shape[1] <= most}

    def _insert_pending(self, leaf: QueueState, job: SchedulerJob) -> None:
        past_use = self._past_use.get(leaf.queue.path, {}).get(job.request.user, 0.0)
        share = leaf.share_of(job) if job.workers else 0.0
        leaf.pending_jobs.add(job, sort_key(job, leaf.queue.ordering == "fair", share, past_use))
        self.shortest_time_limit = min(
            self.shortest_time_limit, leaf.pending_jobs.shortest_time_limit
        )
