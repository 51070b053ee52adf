"""What the scheduler is told, and what it answers."""

from msgspec import Struct

from shoal.records.jobs import Mode
from shoal.resources import Resources


class Request(Struct, frozen=True, kw_only=True):
    """What stays the same about a job. `order` rises with each submission."""

    job: str
    order: int
    user: str
    queue: str
    label: str
    mode: Mode
    min_workers: int
    max_workers: int
    resources: Resources
    priority: int = 0
    time_limit: float | None = None


class Allocation(Struct, frozen=True, kw_only=True):
    """The room of one worker. `serial` is unique among those that are held, and rises with time."""

    serial: int
    job: str
    node: str
    gpus: tuple[int, ...]
    since: float


class Victim(Struct, frozen=True, kw_only=True):
    """A worker that is to give way to `for_job`, and is killed if it has not within `grace`."""

    allocation: Allocation
    for_job: str
    reason: str
    grace: float
