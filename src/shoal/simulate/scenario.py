"""A trace's jobs as they are submitted to one config, and all that is assumed on the way."""

import re
import zlib
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from msgspec.structs import replace

from shoal.config import Config
from shoal.config.messages import listed, suggestion
from shoal.errors import InvalidArgument, JobRejected
from shoal.records.jobs import JobSpec, Mode
from shoal.records.nodes import NodeSpec
from shoal.resources import counted, format_duration
from shoal.scheduler import Scheduler
from shoal.scheduler.routing import choose_queue, find_queues
from shoal.scheduler.settings import Acl, Queue
from shoal.simulate.traces import TraceJob


@dataclass(frozen=True, kw_only=True)
class Options:
    mode: Mode | None = None  # for every job, in place of the trace's
    split: str | None = None  # as in "vision=70,speech=30"
    restart_cost: float = 0.0
    checkpoint_every: float | None = None


class Scenario:
    def __init__(self, config: Config, nodes: Sequence[NodeSpec], options: Options) -> None:
        self.policy = replace(config.policy, root=_open_to_all(config.policy.root))
        self.nodes, self.options, self.groups = nodes, options, config.groups
        self._unstated = config.unstated
        self._leaves = [q.path for q in self.policy.root.walk() if q.is_leaf and not q.stopped]
        self._split = self._given_split(options.split) if options.split else self._by_guarantee()
        self._bounds = list(accumulate(self._split.values()))
        self._leaf_called = cache(self._find_leaf)
        self._has_own_queue = cache(self._finds_own_queue)
        self._noted: Counter[str] = Counter()
        self._unknown_queues: dict[str, None] = {}

    def spec_of(self, job: TraceJob, number: int) -> JobSpec:
        """`number` counts the trace's jobs. Raises InvalidArgument for what cannot be submitted."""
        mode, limit, resources = self.options.mode or job.mode, job.time_limit, job.resources
        self._noted["elastic" if mode is Mode.ELASTIC else "rigid"] += 1
        was_elastic = job.mode is Mode.ELASTIC
        fewest = (was_elastic and job.min_workers) or 1 if mode is Mode.ELASTIC else job.workers
        if limit is not None and mode is not Mode.GANG:
            limit = None
            self._noted["unlimited"] += 1
        elif limit is not None and limit < job.duration:
            limit = job.duration
            self._noted["overran"] += 1
        if resources.memory and "memory" in self._unstated:
            resources = resources._replace(memory=0)
            self._noted["memory"] += 1
        return JobSpec(
            command=("job",),
            mode=mode,
            min_workers=fewest,
            max_workers=job.workers,
            resources=resources,
            queue=self._queue_of(job, number),
            node_label=job.node_label,
            priority=job.priority,
            time_limit=None if limit is None else limit + self.options.restart_cost,
        )

    def assumptions(self) -> list[str]:
        """Those that applied to the jobs so far."""
        options, noted = self.options, self._noted
        shares = ", ".join(
            f"{weight / self._bounds[-1]:.0%} to {queue}" for queue, weight in self._split.items()
        )
        saved = options.checkpoint_every and format_duration(options.checkpoint_every)
        kept = f"its last checkpoint, made every {saved}" if saved else "the beginning"
        cost = format_duration(options.restart_cost)
        conditional = {
            f"A preempted job that is not elastic starts again from {kept}.": noted["rigid"],
            "An elastic job's speed is in proportion to its workers, and it loses no work.": (
                noted["elastic"]
            ),
            "Every job is elastic: it runs on as little as one worker.": options.mode
            is Mode.ELASTIC,
            "Every job is a gang.": options.mode is Mode.GANG,
            "Every job's workers are independent.": options.mode is Mode.INDEPENDENT,
            f"A restart or a change of size costs {cost} without progress.": options.restart_cost,
            f"The config has no queue called {listed(self._unknown_queues)}.": self._unknown_queues,
            f"Jobs without a queue are split: {shares}.": noted["split"],
            "A user's jobs stay together in that.": noted["split by user"],
            f"{counted(noted['overran'], 'job')} ran past the time limit, which is raised to "
            "the run time.": noted["overran"],
            "Only gangs keep the trace's time limits.": noted["unlimited"],
            "Memory is ignored, since not all nodes state theirs.": noted["memory"],
            "Nodes that state no cpus have as many as this machine.": "cpus" in self._unstated,
        }
        return [
            "Workers start and stop at once, and none fails. Anyone may submit to any queue.",
            *(assumption for assumption, applies in conditional.items() if applies),
        ]

    def _queue_of(self, job: TraceJob, number: int) -> str | None:
        if named := next(filter(None, map(self._leaf_called, job.queues)), None):
            return named
        self._unknown_queues.update(dict.fromkeys(job.queues))
        if not self._split or (not self.options.split and self._has_own_queue(job.user)):
            return None
        self._noted["split"] += 1
        self._noted["split by user"] += bool(job.user)
        # Multiples of the golden ratio spread evenly over any stretch of the trace.
        place = zlib.crc32(job.user.encode()) / 2**32 if job.user else number * 0.6180339887 % 1
        return list(self._split)[bisect(self._bounds, place * self._bounds[-1])]

    def _find_leaf(self, name: str) -> str | None:
        found = [queue.path for queue in find_queues(self.policy, name) if queue.is_leaf] or [
            path for path in self._leaves if f".{path}".lower().endswith(f".{name}".lower())
        ]
        return found[0] if len(found) == 1 else None

    def _finds_own_queue(self, user: str) -> bool:
        try:
            return bool(choose_queue(self.policy, None, user, self.groups.get(user, ())))
        except JobRejected:
            return False

    def _given_split(self, text: str) -> dict[str, float]:
        split = {}
        for part in text.split(","):
            match = re.fullmatch(r"\s*([^=\s]+)\s*(?:=\s*(\d{1,9}(?:\.\d+)?)%?\s*)?", part)
            if match is None or not float(match[2] or 1):
                raise InvalidArgument(f"write --split like vision=70,speech=30, not {text!r}.")
            if (leaf := self._find_leaf(match[1])) is None:
                advice = suggestion(match[1], self._leaves)
                raise InvalidArgument(f"--split: no leaf is called {match[1]!r}. {advice}")
            split[leaf] = float(match[2] or 1)
        return split

    def _by_guarantee(self) -> dict[str, float]:
        scheduler = Scheduler(self.policy)
        for node in self.nodes:
            scheduler.set_node(node, usable=True)
        leaves = (queue for queue in scheduler.queues() if queue.is_leaf and not queue.stopped)
        return {queue.name: queue.guaranteed for queue in leaves if queue.guaranteed}


def _open_to_all(queue: Queue) -> Queue:
    children = tuple(map(_open_to_all, queue.children))
    return replace(queue, submitters=Acl(everyone=True), children=children)
