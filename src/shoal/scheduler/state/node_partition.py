"""The nodes with one label, the queues' accounts on them, and the jobs that wait for them."""

import math
from collections import defaultdict
from collections.abc import Mapping

from shoal.resources import NOTHING, Resources
from shoal.scheduler.policy import Policy
from shoal.scheduler.state.pending_jobs import sort_key
from shoal.scheduler.state.queue_shares import divide
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import Placement, SchedulerJob, SchedulerNode, Shape
from shoal.scheduler.state.resource_index import ResourceIndex

_RECENT = 3
_REMEMBERED = 1024


class NodePartition:
    def __init__(self, label: str, policy: Policy, past_use: Mapping[str, Mapping[str, float]]):
        self.label, self.policy, self._past_use = label, policy, past_use
        self.lends = bool(label) and label in policy.non_exclusive_labels
        self.root = QueueState(policy.root, None)
        self.queue_states = {
            queue_state.queue.path: queue_state for queue_state in self.root.walk()
        }
        self.nodes: dict[str, SchedulerNode] = {}
        self.by_available: ResourceIndex[SchedulerNode] = (
            ResourceIndex()
        )  # those on which something could start
        self.sizes: ResourceIndex[int] = (
            ResourceIndex()
        )  # the waiting jobs' shapes: counts, by worker size
        self._shapes: dict[Shape, int] = defaultdict(int)
        self.shortest = math.inf  # no waiting job's time limit is shorter
        self.nominees: dict[SchedulerJob, None] = {}
        self.recent: dict[SchedulerNode, None] = {}  # where workers have last left
        self.total = NOTHING  # of the usable nodes, and what is still held on the others
        self.is_stale = True  # the total has changed, and the shares have yet to follow
        self._least: list[Resources] | None = None
        self._takes: dict[Resources, list[tuple[Resources, int]]] = {}  # by room: size and count
        self._capacities: dict[Resources, int] = {}

    def leaf(self, job: SchedulerJob) -> QueueState:
        return self.queue_states[job.request.queue]

    # Nodes

    def add_node(self, node: SchedulerNode) -> None:
        self.nodes[node.spec.name], self.is_stale = node, True
        node.available = node.kept = NOTHING
        node.outlook = None
        self.refile(node)
        for worker in node.workers.values():
            worker.job.changes += 1
            self.leaf(worker.job).charge(worker.job, 1)

    def remove_node(self, node: SchedulerNode) -> None:
        for job in [job for job in self.nominees if node in job.nomination]:
            self.nominate(job, {})
        for worker in node.workers.values():
            self.leaf(worker.job).charge(worker.job, -1)
        if node.available.millicpus:
            self.by_available.remove(node.available, node)
        del self.nodes[node.spec.name]
        self.recent.pop(node, None)
        self.is_stale = True

    def refile(self, node: SchedulerNode) -> None:
        if node.available.millicpus:
            self.by_available.remove(node.available, node)
        free, kept = node.free, node.kept
        if not node.usable or free.millicpus <= kept.millicpus:
            node.available = NOTHING
            return
        if kept.millicpus:
            free = free.minus(kept)
        node.available = free = free.at_least_zero()
        self.by_available.add(free, node)

    def note_release(self, node: SchedulerNode) -> None:
        self.recent.pop(node, None)
        self.recent[node] = None
        if len(self.recent) > _RECENT:
            del self.recent[next(iter(self.recent))]

    def refresh(self) -> None:
        if not self.is_stale:
            return
        self.is_stale, self._capacities = False, {}
        amounts = [n.spec.resources if n.usable else n.held for n in self.nodes.values()]
        self.total = Resources.total_of(amounts)
        for path, part in divide(self.policy, self.label, self.total).items():
            self.queue_states[path].resize(part, self.total)
        for queue_state in self.queue_states.values():
            for job in queue_state.jobs:
                if job.at_most and job.request.label == self.label:
                    self.rerank(job)

    def capacity(self, size: Resources) -> int:
        """How many workers of this size the usable nodes would take if they were empty."""
        if size not in self._capacities:
            usable = (node.spec.resources for node in self.nodes.values() if node.usable)
            self._capacities[size] = sum(size.count_in(whole) for whole in usable)
        return self._capacities[size]

    # Room that is kept

    def keep(self, *changes: tuple[Resources, Placement, int]) -> None:
        """Keep (1) or let go (-1) places for workers of a size."""
        touched: dict[
            SchedulerNode, None
        ] = {}  # in the order of their last change, which breaks ties
        for size, places, sign in changes:
            for node, count in places.items():
                kept, more = node.kept, sign * count
                if kept is NOTHING:
                    node.kept = size.times(more)
                else:
                    node.kept = (
                        kept.plus(size, more) if kept.millicpus + more * size.millicpus else NOTHING
                    )
                touched[node] = touched.pop(node, None)
        for node in touched:
            if node.available.millicpus or node.free.millicpus > node.kept.millicpus:
                self.refile(node)

    def nominate(self, job: SchedulerJob, places: Placement) -> None:
        """Keep `places` for the job, in place of any it had, and count them as its queue's."""
        self.keep((job.request.resources, job.nomination, -1), (job.request.resources, places, 1))
        self.leaf(job).charge(job, sum(places.values()) - sum(job.nomination.values()))
        job.nomination = places
        if places:
            self.nominees[job] = None
        else:
            self.nominees.pop(job, None)

    # Waiting jobs

    def enqueue(self, job: SchedulerJob) -> None:
        leaf, size = self.leaf(job), job.request.resources
        self._line_up(leaf, job)
        leaf.wanted = leaf.wanted.plus(size, job.at_most)
        leaf.asking[job.request.user] += 1
        leaf.is_stalled = False
        for queue_state in leaf.chain:
            queue_state.waiting += 1
        if size not in self.sizes.items:
            self._least, self._takes = None, {}
        self.sizes.add(size, job.at_least)
        self._shapes[job.shape] += 1

    def dequeue(self, job: SchedulerJob) -> None:
        leaf, size, user = self.leaf(job), job.request.resources, job.request.user
        leaf.pending_jobs.remove(job)
        leaf.wanted = leaf.wanted.plus(size, -job.at_most)
        leaf.asking[user] -= 1
        if not leaf.asking[user]:
            del leaf.asking[user]
        leaf.is_stalled = False
        for queue_state in leaf.chain:
            queue_state.waiting -= 1
        self._shapes[job.shape] -= 1
        if not self._shapes[job.shape]:
            del self._shapes[job.shape]
            self.sizes.remove(size, job.at_least)
        if size not in self.sizes.items:
            self._least, self._takes = None, {}

    def rerank(self, job: SchedulerJob) -> None:
        leaf = self.leaf(job)
        leaf.pending_jobs.remove(job)
        self._line_up(leaf, job)
        leaf.is_stalled = False

    def least_sizes(self) -> list[Resources]:
        if self._least is None:
            self._least = self.sizes.least()
        return self._least

    def shapes_that_fit(self, by_available: ResourceIndex[SchedulerNode]) -> set[Shape]:
        fits: dict[Resources, int] = {}
        for available, nodes in by_available.items.items():
            if (takes := self._takes.get(available)) is None:
                if len(self._takes) >= _REMEMBERED:
                    self._takes.clear()
                takes = [(size, size.count_in(available)) for size in self.sizes.within(available)]
                self._takes[available] = takes
            for size, count in takes:
                fits[size] = fits.get(size, 0) + count * len(nodes)
        counts = self.sizes.items
        return {(size, n) for size, most in fits.items() for n in counts[size] if n <= most}

    def _line_up(self, leaf: QueueState, job: SchedulerJob) -> None:
        past_use = self._past_use.get(leaf.queue.path, {}).get(job.request.user, 0.0)
        share = leaf.share_of(job) if job.workers else 0.0
        leaf.pending_jobs.add(job, sort_key(job, leaf.queue.ordering == "fair", share, past_use))
        self.shortest = min(self.shortest, leaf.pending_jobs.shortest)
