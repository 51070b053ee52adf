"""Helpers to build policies and to drive a `Scheduler` by hand, without processes."""

from collections import Counter

from shoal.records.jobs import JobSpec, Mode
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.scheduler import Policy, Scheduler
from shoal.scheduler.policy import Preemption, Queue, Share


def queue(path, percent=100, *children, most=100, **settings):
    """Return a queue with a guarantee of `percent` and a maximum of `most` percent."""
    shares = {"": Share(percent=percent, max_percent=most)} | settings.pop("shares", {})
    return Queue(path=path, children=children, shares=shares, **settings)


def policy(*queues, lent=(), **preemption):
    """Return a policy with these top-level queues. `lent` lists the non-exclusive labels."""
    return Policy(
        root=Queue(path="", children=queues or (queue("a"),)),
        non_exclusive_labels=frozenset(lent),
        preemption=Preemption(**preemption),
    )


class Bench:
    """A `Scheduler` with nodes and a manual clock. Its jobs run until the test ends them.

    Each node is given as a number of CPUs or as (CPUs, GPUs, label). They are named n0, n1 and so
    on.
    """

    def __init__(self, rules, *nodes):
        self.scheduler, self.now = Scheduler(rules), 100.0
        self.requests, self.held, self.nodes = {}, {}, []
        for index, node in enumerate(nodes):
            cpus, gpus, label = node if isinstance(node, tuple) else (node, 0, "")
            resources = Resources.of(cpus, 0, gpus)
            self.nodes.append(NodeSpec(name=f"n{index}", resources=resources, label=label))
            self.scheduler.set_node(self.nodes[-1], usable=True)

    def add(self, job, queue="a", n=1, *, cpus=1, gpus=0, user="ana", groups=(), **spec):
        """Admit a job and request its workers, without scheduling.

        `n` is a gang's size, (min, max) for an elastic job, or [count] for independent workers.
        """
        mode = {int: Mode.GANG, tuple: Mode.ELASTIC, list: Mode.INDEPENDENT}[type(n)]
        low, high = (n, n) if mode is Mode.GANG else (n[0], n[-1])
        spec = JobSpec(
            command=("true",),
            queue=queue,
            mode=mode,
            min_workers=low,
            max_workers=high,
            resources=Resources.of(cpus, 0, gpus),
            **spec,
        )
        request = self.scheduler.admit(job, len(self.requests), user, spec, groups)
        self.requests[job], self.held[job] = request, []
        self.scheduler.add_job(request)
        self.scheduler.set_lossless(job, mode is Mode.ELASTIC)
        self._ask(job)
        return request

    def submit(self, *args, **kwargs):
        """Add a job, then schedule."""
        self.add(*args, **kwargs)
        return self.schedule()

    def schedule(self):
        """Schedule, and return each job's number of workers, leaving out jobs with none."""
        for allocation in self.scheduler.schedule(self.now):
            job = allocation.job
            if not self.held[job] and (limit := self.requests[job].longest_run):
                self.scheduler.set_deadline(job, self.now + limit)
            self.held[job].append(allocation)
        return {job: len(held) for job, held in self.held.items() if held}

    def end(self, job):
        """Release and remove a job, then schedule."""
        for allocation in self.held.pop(job):
            self.scheduler.release(allocation)
        self.scheduler.remove_job(job)
        return self.schedule()

    def preempt(self):
        """Advance the clock by a second, and return the victims of a preemption round."""
        self.now += 1
        return self.scheduler.preempt(self.now)

    def leave(self, victims):
        """Release the victims' allocations, request replacements, then schedule."""
        for victim in victims:
            self.held[victim.allocation.job].remove(victim.allocation)
            self.scheduler.release(victim.allocation)
            self._ask(victim.allocation.job)
        return self.schedule()

    def round(self):
        """Run a preemption round and release its victims. Return how many workers each job lost."""
        victims = self.preempt()
        self.leave(victims)
        return Counter(victim.allocation.job for victim in victims)

    def where(self, job):
        """Return the node of each of the job's workers."""
        return [allocation.node for allocation in self.held[job]]

    def why(self, job):
        return self.scheduler.explain(job, self.now)

    def _ask(self, job):
        request, held = self.requests[job], len(self.held[job])
        least = 1 if request.mode is Mode.INDEPENDENT else max(1, request.min_workers - held)
        self.scheduler.ask(job, least, request.max_workers - held)
