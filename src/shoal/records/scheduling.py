"""The scheduler's reports: queue status, backfill reservations, and why a job is pending."""

from msgspec import Struct

from shoal.resources import Resources


class QueueStatus(Struct, frozen=True, kw_only=True):
    """A queue's limits and usage in one node partition, that is, on the nodes with one label.

    `guaranteed`, `maximum` and `used` are fractions of the partition. Of the `waiting_jobs`, the
    `ineligible_jobs` ask for nothing yet, because of a hold, a dependency or their array.
    """

    name: str
    label: str
    is_leaf: bool
    stopped: bool
    guaranteed: float
    maximum: float
    used: float
    held: Resources
    wanted: Resources
    running_jobs: int
    waiting_jobs: int
    ineligible_jobs: int


class Reservation(Struct, frozen=True, kw_only=True):
    """A backfill reservation: a node's resources, kept for a pending job as they become free."""

    node: str
    workers: int


class Why(Struct, frozen=True, kw_only=True):
    """The explanation of why a job is pending.

    `reason` is a short fixed code. `message` compares what the job asked for with what there is.
    """

    reason: str
    message: str
    jobs_ahead: list[str] = []
    estimated_start: float | None = None
