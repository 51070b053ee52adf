"""The scheduling policy: the queue tree, queue mappings and preemption settings.

These are plain records. The `config` package validates them and resolves inherited settings.
"""

from collections.abc import Collection, Iterator
from typing import Literal

from msgspec import Struct

from shoal.resources import Resources


class Share(Struct, frozen=True, kw_only=True):
    """A queue's guarantee and maximum, relative to its parent, on the nodes with one label.

    Siblings all give `percent`, all `weight` or all `amount`. `max_percent` is of the parent's
    maximum. A resource that an amount leaves at 0 gets the largest fraction among those it names.
    """

    percent: float | None = None
    weight: float | None = None
    amount: Resources | None = None
    max_percent: float = 100.0
    max_amount: Resources | None = None


class Acl(Struct, frozen=True, kw_only=True):
    """An access control list of users and groups."""

    everyone: bool = False
    users: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()

    def allows(self, user: str, groups: Collection[str]) -> bool:
        return self.everyone or user in self.users or not self.groups.isdisjoint(groups)


class Queue(Struct, frozen=True, kw_only=True):
    """The settings of a queue, with its child queues. Jobs run only in leaves.

    `shares` is keyed by node label, and "" stands for the unlabelled nodes. A label that is
    accessible but has no entry gives no guarantee and the parent's maximum. A label that the policy
    never mentions is open to every queue, in the shares that they have of the unlabelled nodes.
    """

    path: str  # dotted, without "root."; "" for the root
    children: tuple["Queue", ...] = ()
    is_parent: bool = False  # even without children
    shares: dict[str, Share] = {}
    labels: frozenset[str] | None = None  # the labels that it may use; None for all
    default_label: str = ""
    stopped: bool = False
    submitters: Acl = Acl(everyone=True)
    admins: Acl = Acl()  # may also submit, and cancel or read any job of the queue

    ordering: Literal["fifo", "fair"] = "fifo"  # of a leaf's jobs
    usage_half_life: float | None = None  # if set, users who have lately used less go first
    children_by_priority: bool = False  # YARN's priority-utilization
    priority: int = 0  # among its siblings, if the parent has `children_by_priority`
    default_job_priority: int = 0
    max_priority: int | None = None  # of a job, unless an admin asks for more

    min_user_percent: float = 100.0
    user_limit_factor: float | None = None  # of the guarantee; None for no limit but the maximum
    user_weights: dict[str, float] = {}
    max_allocation: Resources | None = None  # for one worker; 0 leaves a resource unlimited
    max_jobs: int | None = None  # pending and running; more are refused
    max_running_jobs: int | None = None  # more stay pending
    default_time_limit: float | None = None
    max_time_limit: float | None = None
    max_grace: float | None = None  # None for the cluster's grace
    idle_timeout: float | None = None

    protected: bool = False  # from preemption by other queues
    protected_within: bool = False  # from preemption by its own jobs of higher priority

    @property
    def is_leaf(self) -> bool:
        return not (self.children or self.is_parent)

    def walk(self) -> Iterator["Queue"]:
        """Yield this queue and all its descendants, parents first."""
        yield self
        for child in self.children:
            yield from child.walk()


class QueueMapping(Struct, frozen=True, kw_only=True):
    """A rule that sends a user's or group's jobs to a queue, like YARN's queue mappings.

    `name` may be %user, for any user. `queue` may contain %user, %primary_group or
    %secondary_group.
    """

    kind: Literal["user", "group"]
    name: str
    queue: str


class Preemption(Struct, frozen=True, kw_only=True):
    """The settings of preemption, with times in seconds.

    By default, a queue below its guarantee reclaims all that it needs in one round.
    """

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
    """All settings of a scheduler. The default is one queue, named "default".

    Jobs that ask for no label may also run on nodes with one of the `non_exclusive_labels`.
    """

    root: Queue = Queue(path="", children=(Queue(path="default", shares={"": Share(percent=100)}),))
    non_exclusive_labels: frozenset[str] = frozenset()
    mappings: tuple[QueueMapping, ...] = ()
    mappings_override: bool = False
    preemption: Preemption = Preemption()
    run_as_user: bool = False  # each job runs under its owner's Unix account
