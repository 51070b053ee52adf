"""How the workers of a job find each other. `lifecycle/generations.py` has the rules.

Both sides send their whole position, never a change to it, so that a message lost with a
connection is made good by the next one.
"""

from msgspec import Struct


class Address(Struct, frozen=True):
    """Where a worker listens for its peers. Those with the same `machine` can share memory."""

    host: str
    port: int
    machine: str


class Reached(Struct, frozen=True):
    generation: int
    rounds: int


class Presence(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A worker's own account of where it stands."""

    world: Address | None = None  # set once it has called shoal.world()
    worlds: int = 0  # how many of its earlier processes did
    call: int = -1  # the `iterate` call that it entered last
    ready: Address | None = None  # set once it has loaded, and may be admitted to that call
    holds_state: bool = False
    start: Reached | None = None  # set while it works on rounds: where it began
    timeout: float | None = None  # set while it sends pulses: the job's `round_timeout`
    begun: Reached | None = None  # the last round that it had to abandon
    stuck: int = 0  # the last generation in which it lost touch with a peer
    trouble: str = ""  # and how
    left: bool = False  # asked to leave, it is out of every generation and its state is safe


class Member(Struct, frozen=True):
    slot: int
    attempt: int
    address: Address


class Commit(Struct, frozen=True, kw_only=True):
    """The end of a call. `rounds` and `generation` identify the state that it ended with."""

    rounds: int
    generation: int
    leader: int


class View(Struct, frozen=True, kw_only=True):
    """The controller's account of a job, the same for all of its workers."""

    call: int = 0  # calls before this one are committed
    last_commit: Commit | None = None
    generation: int = 0
    members: tuple[Member, ...] = ()  # of that generation; none while the job cannot go on
    broken: int = 0  # generations up to this one must be abandoned at once
    slots: tuple[int, ...] = ()  # those that are, or will soon be, at work
    leaving: tuple[int, ...] = ()
    saver: int | None = None  # who must save before leaving, since nobody who stays has the state
    saved: int | None = None  # rounds in the latest save of this call
    world: tuple[Address, ...] = ()  # a gang's ranks, once all have called shoal.world()
    absent: tuple[int, ...] = ()  # ranks that ended before that
