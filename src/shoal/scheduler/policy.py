"""The policy that a scheduler follows. `config/` checks it, and resolves all inheritance."""

from collections.abc import Collection, Iterator
from typing import Literal

from msgspec import Struct

from shoal.resources import Resources


class Share(Struct, frozen=True, kw_only=True):
    """A queue's part of its parent on the nodes with one label.

    Siblings all give `percent`, all `weight` or all `amount`. `max_percent` is of the parent's
    maximum. A resource that an amount leaves at 0 follows the largest share that it does name.
    """

    percent: float | None = None
    weight: float | None = None
    amount: Resources | None = None
    max_percent: float = 100.0
    max_amount: Resources | None = None


class Acl(Struct, frozen=True, kw_only=True):
    everyone: bool = False
    users: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()

    def allows(self, user: str, groups: Collection[str]) -> bool:
        return self.everyone or user in self.users or not self.groups.isdisjoint(groups)


class Queue(Struct, frozen=True, kw_only=True):
    """A queue and those below it. Jobs run only in leaves.

    `shares` is keyed by label, and "" stands for the unlabelled nodes. A label that is accessible
    but has no entry gives no guarantee and the parent's maximum. A label that the settings never
    mention is open to every queue, in the shares that they have of the unlabelled nodes.
    """

    path: str  # dotted, without "root."; "" for the root
    children: tuple["Queue", ...] = ()
    is_parent: bool = False  # even without children
    shares: dict[str, Share] = {}
    labels: frozenset[str] | None = None  # those that it may use; None for all
    default_label: str = ""
    stopped: bool = False
    submitters: Acl = Acl(everyone=True)
    admins: Acl = Acl()  # may also submit, and cancel or read any job of the queue

    ordering: Literal["fifo", "fair"] = "fifo"  # of a leaf's jobs
    usage_half_life: float | None = None  # if set, users who have lately used less go first
    children_by_priority: bool = False  # YARN's priority-utilization
    priority: int = 0  # among its siblings, if their parent says so
    default_job_priority: int = 0

    min_user_percent: float = 100.0
    user_limit_factor: float | None = None  # of the guarantee; None for no limit but the maximum
    user_weights: dict[str, float] = {}
    max_allocation: Resources | None = None  # for one worker; 0 leaves a resource unlimited
    max_jobs: int | None = None  # waiting and running; more are refused
    max_running_jobs: int | None = None  # more wait
    default_time_limit: float | None = None
    max_time_limit: float | None = None

    protected: bool = False  # from preemption by other queues
    protected_within: bool = False  # from preemption by its own jobs of higher priority

    @property
    def is_leaf(self) -> bool:
        return not (self.children or self.is_parent)

    def walk(self) -> Iterator["Queue"]:
        """This queue and all below it, parents first."""
        yield self
        for child in self.children:
            yield from child.walk()


class QueueMapping(Struct, frozen=True, kw_only=True):
    """`name` may be %user; `queue` may hold %user, %primary_group or %secondary_group."""

    kind: Literal["user", "group"]
    name: str
    queue: str


class Preemption(Struct, frozen=True, kw_only=True):
    """Times are in seconds. The defaults give an owner all that it needs in one round."""

    enabled: bool = True
    interval: float = 1.0
    grace: float = 15.0  # YARN's max_wait_before_kill
    total_per_round: float = 1.0
    natural_termination_factor: float = 1.0
    dead_zone: float = 0.0  # YARN's max_ignored_over_capacity
    observe_only: bool = False
    select_for_reservations: bool = False
    balance: bool = False
    balance_grace: float = 300.0
    min_run_time: float = 0.0
    by_priority: bool = True  # within a queue


class Policy(Struct, frozen=True, kw_only=True):
    root: Queue = Queue(path="", children=(Queue(path="default", shares={"": Share(percent=100)}),))
    non_exclusive_labels: frozenset[str] = frozenset()
    mappings: tuple[QueueMapping, ...] = ()
    mappings_override: bool = False
    preemption: Preemption = Preemption()
