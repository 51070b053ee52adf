"""What the scheduler is told, and what it answers."""

from msgspec import Struct, field

from shoal.records.jobs import Mode
from shoal.resources import Resources

# Field names are spelt out so that renaming an attribute cannot change the job database.


class Request(Struct, frozen=True, kw_only=True):
    """What stays the same about a job. `order` rises with each submission."""

    job: str = field(name="job")
    order: int = field(name="order")
    user: str = field(name="user")
    queue: str = field(name="queue")
    label: str = field(name="label")
    mode: Mode = field(name="mode")
    min_workers: int = field(name="min_workers")
    max_workers: int = field(name="max_workers")
    resources: Resources = field(name="resources")
    priority: int = field(name="priority", default=0)
    time_limit: float | None = field(name="time_limit", default=None)


class Allocation(Struct, frozen=True, kw_only=True):
    """The room of one worker. `serial` is unique among those that are held, and rises with time."""

    serial: int = field(name="serial")
    job: str = field(name="job")
    node: str = field(name="node")
    gpus: tuple[int, ...] = field(name="gpus")
    since: float = field(name="since")


class Victim(Struct, frozen=True, kw_only=True):
    """A worker that is to give way to `for_job`, and is killed if it has not within `grace`."""

    allocation: Allocation
    for_job: str
    reason: str
    grace: float
