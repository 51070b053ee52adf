"""All that the scheduler knows, and the few ways in which that changes."""

import math
from collections import Counter
from collections.abc import Mapping

from shoal.records.nodes import NodeSpec
from shoal.scheduler.accounts import Account
from shoal.scheduler.model import Allocation
from shoal.scheduler.pool import Pool
from shoal.scheduler.settings import Policy
from shoal.scheduler.state import Job, Node, Places, Worker


class Books:
    def __init__(self, policy: Policy) -> None:
        self.nodes: dict[str, Node] = {}
        self.whole_nodes: dict[str, NodeSpec] = {}  # with what other programs have taken
        self.jobs: dict[str, Job] = {}
        self.workers: dict[int, Worker] = {}
        self.past_use: dict[str, Mapping[str, float]] = {}  # by queue and user
        self.changes = 0  # rises with every event, so that answers can be kept until the next
        self.last_end = -math.inf  # no time limit or grace ends later
        self._serial = 0
        self.open(policy)

    def open(self, policy: Policy) -> None:
        """Enter every node and job anew, under this policy."""
        self.policy = policy
        self.pools: dict[str, Pool] = {}
        self.admitted: Counter[str] = Counter()  # jobs by queue, those below it included
        self.running: Counter[str] = Counter()
        self.queues = self.pool("").accounts
        self.limits_jobs = any(q.max_running_jobs is not None for q in policy.root.walk())
        for node in self.nodes.values():
            self.pool(node.spec.label).add_node(node)
        for job in self.jobs.values():
            claim, job.claim = job.claim, {}
            self.count(self.admitted, job, 1)
            self.count(self.running, job, bool(job.workers))
            if job.at_most:
                self.home(job).enqueue(job)
                self.home(job).claim(job, claim)

    def pool(self, label: str) -> Pool:
        if label not in self.pools:
            self.pools[label] = Pool(label, self.policy, self.past_use)
        return self.pools[label]

    def home(self, job: Job) -> Pool:
        return self.pool(job.request.label)

    def lenders(self, label: str) -> list[Pool]:
        """Where else a job that asks for this label may run."""
        return [] if label else [pool for pool in self.pools.values() if pool.lends]

    def refresh(self) -> None:
        for pool in self.pools.values():
            pool.refresh()

    def count(self, counter: Counter[str], job: Job, change: int) -> None:
        for account in self.queues[job.request.queue].chain:
            counter[account.queue.path] += change

    def full_queue(self, job: Job) -> Account | None:
        """The queue, if any, that runs as many jobs as it may, and so keeps this one waiting."""
        if self.limits_jobs and not job.workers:
            for account in self.queues[job.request.queue].chain:
                limit = account.queue.max_running_jobs
                if limit is not None and self.running[account.queue.path] >= limit:
                    return account
        return None

    def ask(self, job: Job, at_least: int, at_most: int) -> None:
        home = self.home(job)
        if job.at_most:
            home.dequeue(job)
        job.at_least, job.at_most = at_least, at_most
        job.shape = job.request.resources, at_least
        if at_most:
            home.enqueue(job)
        else:
            job.reserved, job.passed_over = {}, 0
        if job.claim and not at_least <= sum(job.claim.values()) <= at_most:
            home.claim(job, {})

    def grant(self, job: Job, places: Places, now: float) -> list[Allocation]:
        granted, gpus = [], job.request.resources.gpus
        rest = job.at_most - sum(places.values())
        self.ask(job, 0, 0)
        for node, count in places.items():
            all_gpus = range(node.spec.resources.gpus if gpus else 0)
            idle = [gpu for gpu in all_gpus if gpu not in node.busy_gpus]
            allocations = [
                Allocation(
                    serial=self._serial + 1 + index,
                    job=job.request.job,
                    node=node.spec.name,
                    gpus=tuple(idle[index * gpus : (index + 1) * gpus]),
                    since=now,
                )
                for index in range(count)
            ]
            self.hold(job, node, allocations)
            granted += allocations
        if rest:
            self.ask(job, 1, rest)
        return granted

    def hold(self, job: Job, node: Node, allocations: list[Allocation]) -> None:
        if not job.workers:
            self.count(self.running, job, 1)
        for allocation in allocations:
            serial, worker = allocation.serial, Worker(allocation, job, node)
            self.workers[serial] = job.workers[serial] = node.workers[serial] = worker
            self._serial = max(self._serial, serial)
            node.busy_gpus.update(allocation.gpus)
        self._charge(job, node, len(allocations))

    def release(self, job: Job, node: Node, allocations: list[Allocation]) -> None:
        for allocation in allocations:
            serial = allocation.serial
            self.workers.pop(serial).leaves_by = math.inf  # nobody waits for it any more
            del job.workers[serial], node.workers[serial]
            node.busy_gpus.difference_update(allocation.gpus)
        if not job.workers:
            self.count(self.running, job, -1)
        self._charge(job, node, -len(allocations)).note_release(node)

    def _charge(self, job: Job, node: Node, workers: int) -> Pool:
        pool = self.pools[node.spec.label]
        node.free, node.outlook = node.free.plus(job.request.resources, -workers), None
        job.changes += 1
        pool.refile(node)
        pool.leaf(job).charge(job, workers)
        pool.is_stale |= not node.usable
        if job.at_most:
            self.home(job).rerank(job)
        return pool
