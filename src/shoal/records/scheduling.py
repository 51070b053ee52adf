"""What the scheduler says of its queues and its decisions."""

from msgspec import Struct

from shoal.resources import Resources


class QueueStatus(Struct, frozen=True, kw_only=True):
    """A queue on the nodes with one label. The shares are fractions of those nodes."""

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


class Reservation(Struct, frozen=True, kw_only=True):
    """Room on a node that is kept for a waiting job as it becomes free."""

    node: str
    workers: int


class Why(Struct, frozen=True, kw_only=True):
    """`reason` is a short fixed code. `message` sets what was asked beside what there is."""

    reason: str
    message: str
    jobs_ahead: list[str] = []
    estimated_start: float | None = None
