"""The nodes with one label, the queues' accounts on them, and the jobs that wait for them."""

import math
from collections import defaultdict
from collections.abc import Mapping

from shoal.resources import NOTHING, Resources
from shoal.scheduler.accounts import Account
from shoal.scheduler.line import rank
from shoal.scheduler.settings import Policy
from shoal.scheduler.shares import divide
from shoal.scheduler.shelves import Shelves
from shoal.scheduler.state import Job, Node, Places, Shape, count_in

_RECENT = 3
_REMEMBERED = 1024


class Pool:
    def __init__(self, label: str, policy: Policy, past_use: Mapping[str, Mapping[str, float]]):
        self.label, self.policy, self._past_use = label, policy, past_use
        self.lends = bool(label) and label in policy.non_exclusive_labels
        self.root = Account(policy.root, None)
        self.accounts = {account.queue.path: account for account in self.root.walk()}
        self.nodes: dict[str, Node] = {}
        self.rooms: Shelves[Node] = Shelves()  # those on which something could start
        self.sizes: Shelves[int] = Shelves()  # the waiting jobs' shapes: counts, by worker size
        self._shapes: dict[Shape, int] = defaultdict(int)
        self.shortest = math.inf  # no waiting job's time limit is shorter
        self.claimants: dict[Job, None] = {}
        self.recent: dict[Node, None] = {}  # where workers have last left
        self.total = NOTHING  # of the usable nodes, and what is still held on the others
        self.is_stale = True  # the total has changed, and the shares have yet to follow
        self._least: list[Resources] | None = None
        self._takes: dict[Resources, list[tuple[Resources, int]]] = {}  # by room: size and count
        self._capacities: dict[Resources, int] = {}

    def leaf(self, job: Job) -> Account:
        return self.accounts[job.request.queue]

    # Nodes

    def add_node(self, node: Node) -> None:
        self.nodes[node.spec.name], self.is_stale = node, True
        node.room = node.kept = NOTHING
        node.outlook = None
        self.refile(node)
        for worker in node.workers.values():
            worker.job.changes += 1
            self.leaf(worker.job).charge(worker.job, 1)

    def remove_node(self, node: Node) -> None:
        for job in [job for job in self.claimants if node in job.claim]:
            self.claim(job, {})
        for worker in node.workers.values():
            self.leaf(worker.job).charge(worker.job, -1)
        if node.room[0]:
            self.rooms.remove(node.room, node)
        del self.nodes[node.spec.name]
        self.recent.pop(node, None)
        self.is_stale = True

    def refile(self, node: Node) -> None:
        if node.room[0]:
            self.rooms.remove(node.room, node)
        free, kept = node.free, node.kept
        if not node.usable or free[0] <= kept[0]:
            node.room = NOTHING
            return
        if kept[0]:
            free = free.minus(kept)
        if free[1] < 0 or free[2] < 0:
            free = Resources(free[0], max(free[1], 0), max(free[2], 0))
        node.room = free
        self.rooms.add(free, node)

    def note_release(self, node: Node) -> None:
        self.recent.pop(node, None)
        self.recent[node] = None
        if len(self.recent) > _RECENT:
            del self.recent[next(iter(self.recent))]

    def refresh(self) -> None:
        if not self.is_stale:
            return
        self.is_stale, self._capacities = False, {}
        amounts = [n.spec.resources if n.usable else n.held for n in self.nodes.values()]
        self.total = Resources(*map(sum, zip(*amounts, strict=True)))
        for path, part in divide(self.policy, self.label, self.total).items():
            self.accounts[path].resize(part, self.total)
        for account in self.accounts.values():
            for job in account.jobs:
                if job.at_most and job.request.label == self.label:
                    self.rerank(job)

    def capacity(self, size: Resources) -> int:
        """How many workers of this size the usable nodes would take if they were empty."""
        if size not in self._capacities:
            usable = (node.spec.resources for node in self.nodes.values() if node.usable)
            self._capacities[size] = sum(count_in(size, whole) for whole in usable)
        return self._capacities[size]

    # Room that is kept

    def keep(self, *changes: tuple[Resources, Places, int]) -> None:
        """Keep (1) or let go (-1) places for workers of a size."""
        touched: dict[Node, None] = {}  # in the order of their last change, which breaks ties
        for size, places, sign in changes:
            for node, count in places.items():
                kept, more = node.kept, sign * count
                if kept is NOTHING:
                    node.kept = size.times(more)
                else:
                    node.kept = kept.plus(size, more) if kept[0] + more * size[0] else NOTHING
                touched[node] = touched.pop(node, None)
        for node in touched:
            if node.room[0] or node.free[0] > node.kept[0]:
                self.refile(node)

    def claim(self, job: Job, places: Places) -> None:
        """Keep `places` for the job, in place of any it had, and count them as its queue's."""
        self.keep((job.request.resources, job.claim, -1), (job.request.resources, places, 1))
        self.leaf(job).charge(job, sum(places.values()) - sum(job.claim.values()))
        job.claim = places
        if places:
            self.claimants[job] = None
        else:
            self.claimants.pop(job, None)

    # Waiting jobs

    def enqueue(self, job: Job) -> None:
        leaf, size = self.leaf(job), job.request.resources
        self._line_up(leaf, job)
        leaf.wanted = leaf.wanted.plus(size, job.at_most)
        leaf.asking[job.request.user] += 1
        leaf.is_stalled = False
        for account in leaf.chain:
            account.waiting += 1
        if size not in self.sizes.items:
            self._least, self._takes = None, {}
        self.sizes.add(size, job.at_least)
        self._shapes[job.shape] += 1

    def dequeue(self, job: Job) -> None:
        leaf, size, user = self.leaf(job), job.request.resources, job.request.user
        leaf.line.remove(job)
        leaf.wanted = leaf.wanted.plus(size, -job.at_most)
        leaf.asking[user] -= 1
        if not leaf.asking[user]:
            del leaf.asking[user]
        leaf.is_stalled = False
        for account in leaf.chain:
            account.waiting -= 1
        self._shapes[job.shape] -= 1
        if not self._shapes[job.shape]:
            del self._shapes[job.shape]
            self.sizes.remove(size, job.at_least)
        if size not in self.sizes.items:
            self._least, self._takes = None, {}

    def rerank(self, job: Job) -> None:
        leaf = self.leaf(job)
        leaf.line.remove(job)
        self._line_up(leaf, job)
        leaf.is_stalled = False

    def least_sizes(self) -> list[Resources]:
        if self._least is None:
            self._least = self.sizes.least()
        return self._least

    def shapes_that_fit(self, rooms: Shelves[Node]) -> set[Shape]:
        fits: dict[Resources, int] = {}
        for room, nodes in rooms.items.items():
            if (takes := self._takes.get(room)) is None:
                if len(self._takes) >= _REMEMBERED:
                    self._takes.clear()
                takes = [(size, count_in(size, room)) for size in self.sizes.within(room)]
                self._takes[room] = takes
            for size, count in takes:
                fits[size] = fits.get(size, 0) + count * len(nodes)
        counts = self.sizes.items
        return {(size, n) for size, most in fits.items() for n in counts[size] if n <= most}

    def _line_up(self, leaf: Account, job: Job) -> None:
        past_use = self._past_use.get(leaf.queue.path, {}).get(job.request.user, 0.0)
        share = leaf.share_of(job) if job.workers else 0.0
        leaf.line.add(job, rank(job, leaf.queue.ordering == "fair", share, past_use))
        self.shortest = min(self.shortest, leaf.line.shortest)
