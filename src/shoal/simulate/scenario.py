"""Conversion of a trace's jobs into submissions to one config, and the assumptions it makes."""

from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from shoal.config import Config
from shoal.records.jobs import JobSpec, Mode
from shoal.resources import Resources
from shoal.scheduler.policy import Acl, Queue
from shoal.simulate.assignment import Assignment
from shoal.simulate.traces import TraceJob
from shoal.util.units import counted, format_duration


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `shoal simulate` that change how a trace's jobs are submitted and run."""

    mode: Mode | None = None  # for every job, in place of the trace's
    split: str | None = None  # as in "vision=70,speech=30"
    restart_cost: float = 0.0
    checkpoint_every: float | None = None


class Scenario:
    """A config and options under which a trace is replayed. Any user may submit to any queue."""

    def __init__(self, config: Config, options: Options) -> None:
        self.policy = replace(config.policy, root=_open_to_all(config.policy.root))
        self.nodes, self.options, self.groups = config.nodes, options, config.groups
        self.assignment = Assignment(config, options.split)
        self._unstated = config.unstated
        self._node_sizes = Counter(node.resources for node in config.nodes)
        self._counts: Counter[str] = Counter()

    def spec_of(self, job: TraceJob, number: int) -> JobSpec:
        """Return the job spec to submit for `job`, whose index in the trace is `number`.

        Raises InvalidArgument if the job cannot be submitted.
        """
        mode, limit, resources = self.options.mode or job.mode, job.time_limit, job.resources
        self._counts["elastic" if mode is Mode.ELASTIC else "rigid"] += 1
        was_elastic = job.mode is Mode.ELASTIC
        fewest = (was_elastic and job.min_workers) or 1 if mode is Mode.ELASTIC else job.workers
        if limit is not None and mode is not Mode.GANG:
            limit = None
            self._counts["unlimited"] += 1
        elif limit is not None and limit < job.duration:
            limit = job.duration
            self._counts["overran"] += 1
        if resources.memory and "memory" in self._unstated:
            resources = resources._replace(memory=0)
            self._counts["memory"] += 1
        nodes = job.nodes
        if nodes and self.options.mode not in (None, Mode.GANG):
            nodes = None
            self._counts["not spread"] += 1
        elif nodes and job.may_pack and self._nodes_that_fit(resources) < nodes:
            nodes = None
            self._counts["packed"] += 1
        return JobSpec(
            command=("job",),
            mode=mode,
            min_workers=fewest,
            max_workers=job.workers,
            nodes=nodes,
            resources=resources,
            queue=self.assignment.queues[number],
            node_label=job.node_label,
            priority=job.priority,
            array=job.array,
            hold=job.hold > 0,
            time_limit=None if limit is None else limit + self.options.restart_cost,
        )

    def _nodes_that_fit(self, worker: Resources) -> int:
        return sum(count for size, count in self._node_sizes.items() if worker.fits_in(size))

    def assumptions(self) -> list[str]:
        """Return, as sentences for the user, the assumptions applied to the jobs so far."""
        options, counts = self.options, self._counts
        interval = options.checkpoint_every and format_duration(options.checkpoint_every)
        kept = f"its last checkpoint, made every {interval}" if interval else "the beginning"
        cost = format_duration(options.restart_cost)
        conditional = {
            f"A preempted job that is not elastic starts again from {kept}.": counts["rigid"],
            "An elastic job's speed is in proportion to its workers, and it loses no work.": (
                counts["elastic"]
            ),
            "Every job is elastic: down to its min_workers, or else to one.": options.mode
            is Mode.ELASTIC,
            "Every job is a gang.": options.mode is Mode.GANG,
            "Every job's workers are independent.": options.mode is Mode.INDEPENDENT,
            f"A restart or a change of size costs {cost} without progress.": options.restart_cost,
            f"{counted(counts['overran'], 'job')} ran past the time limit, which is raised to "
            "the run time.": counts["overran"],
            "Only gangs keep the trace's time limits.": counts["unlimited"],
            "Only gangs keep the trace's numbers of nodes.": counts["not spread"],
            f"For {counted(counts['packed'], 'job')} the config has too few nodes, so the workers "
            "may share one.": counts["packed"],
            "Memory is ignored, since not all nodes state theirs.": counts["memory"],
            "Nodes that state no cpus have as many as this machine.": "cpus" in self._unstated,
        }
        return [
            "Workers start and stop at once, and none fails. Anyone may submit to any queue.",
            *(assumption for assumption, applies in conditional.items() if applies),
            *self.assignment.assumptions(),
        ]


def _open_to_all(queue: Queue) -> Queue:
    children = tuple(map(_open_to_all, queue.children))
    return replace(queue, submitters=Acl(everyone=True), children=children)
