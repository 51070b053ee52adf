"""The rows of steps that `squeue -s` and `sacct` show under their jobs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shoal.compat.slurm.listing import states
from shoal.compat.slurm.listing.jobs import JobRow, Listing
from shoal.compat.slurm.syntax import ids
from shoal.protocol.api import Amount
from shoal.records.arrays import base_id
from shoal.records.jobs import Exit
from shoal.records.steps import Step, StepQuery
from shoal.resources import Resources

# The times of a job and of its steps may have been converted to Unix time at different moments.
_CLOCK_TOLERANCE = 0.005
_JOBS_PER_REQUEST = 2000


class StepRow(NamedTuple):
    """A step of a job. Its script counts as one, whose `number` is "batch"."""

    job: JobRow
    number: str
    name: str
    state: str
    exit_code: str
    started_at: float
    finished_at: float | None
    nodes: Sequence[str]
    tasks: int
    amount: Amount

    @property
    def id(self) -> str:
        return f"{self.job.id}.{self.number}"

    @property
    def node_list(self) -> str:
        return self.job.listing.node_list(self.nodes)

    @property
    def elapsed(self) -> int:
        job = self.job.status
        end = self.finished_at or job.finished_at or job.as_of or 0
        return max(0, int(end) - int(self.started_at))


class Steps:
    """The steps of some jobs, which are fetched all at once."""

    def __init__(self, listing: Listing, rows: Iterable[JobRow]) -> None:
        self._by_job: dict[str, list[Step]] = defaultdict(list)
        jobs = list({row.status.id: None for row in rows if row.status.started_at is not None})
        for start in range(0, len(jobs), _JOBS_PER_REQUEST):
            query = StepQuery(jobs[start : start + _JOBS_PER_REQUEST])
            for step in listing.connection.call("POST", "/steps/search", list[Step], body=query):
                self._by_job[step.job].append(step)

    def of(self, row: JobRow) -> list[StepRow]:
        """Return the steps of the run that a row shows, with its script first."""
        job = row.status
        if job.started_at is None:
            return []
        first = job.started_at - _CLOCK_TOLERANCE
        last = (job.finished_at or math.inf) + _CLOCK_TOLERANCE
        steps = [_row(row, s) for s in self._by_job[job.id] if first <= s.started_at <= last]
        return [_script(row, job.started_at), *steps] if row.has_script else steps


def is_named(row: JobRow, step: str | None, references: Sequence[ids.Reference]) -> bool:
    """Return whether a list of ids selects this step. An empty list, or its job's id, does."""
    jobs = row.status.id, base_id(row.status.id)
    return not references or any(r.job in jobs and r.step in (None, step) for r in references)


def _script(row: JobRow, started_at: float) -> StepRow:
    job = row.status
    if job.finished_at is None:
        state = "RUNNING"
    elif row.state in ("COMPLETED", "OUT_OF_MEMORY"):
        state = row.state
    elif row.exit_code.startswith("0:") or row.state == "NODE_FAIL":
        state = "CANCELLED"
    else:
        state = "FAILED"
    where = row.nodes[:1], 1, row.per_node
    return StepRow(row, "batch", "batch", state, row.exit_code, started_at, job.finished_at, *where)


def _row(row: JobRow, step: Step) -> StepRow:
    ending = step.exit or Exit()
    state, code = states.BY_STATE[step.state], f"{ending.code or 0}:{ending.signal or 0}"
    if ending.out_of_memory:
        state, code = "OUT_OF_MEMORY", "0:125"
    elif ending.signal:
        state = "CANCELLED"
    total = Resources.total_of(placement.resources for placement in step.placements)
    return StepRow(
        job=row,
        number=str(step.number),
        name=step.name,
        state=state,
        exit_code=code,
        started_at=step.started_at,
        finished_at=step.finished_at,
        nodes=list(dict.fromkeys(placement.node for placement in step.placements)),
        tasks=step.tasks,
        amount=Amount(math.ceil(total.cpus), total.memory, total.gpus),
    )
