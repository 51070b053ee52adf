"""How the workers of a job find each other. `lifecycle/generations.py` has the rules.

Both sides send their whole position, never a change to it, so that a message lost with a
connection is made good by the next one.
"""

from msgspec import Struct, field

# Field names are spelt out so that renaming an attribute cannot change what is stored or sent.


class Address(Struct, frozen=True):
    """Where a worker listens for its peers. Those with the same `machine` can share memory."""

    host: str = field(name="host")
    port: int = field(name="port")
    machine: str = field(name="machine")


class Reached(Struct, frozen=True):
    generation: int = field(name="generation")
    rounds: int = field(name="rounds")


class Presence(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A worker's own account of where it stands."""

    # Set once it has called shoal.world().
    world: Address | None = field(name="world", default=None)
    worlds: int = field(name="worlds", default=0)  # how many of its earlier processes did
    call: int = field(name="call", default=-1)  # the `iterate` call that it entered last
    # Set once it has loaded, and may be admitted to that call.
    ready: Address | None = field(name="ready", default=None)
    holds_state: bool = field(name="holds_state", default=False)
    # Set while it works on rounds: where it began.
    start: Reached | None = field(name="start", default=None)
    # Set while it sends pulses: the job's `round_timeout`.
    timeout: float | None = field(name="timeout", default=None)
    # The last round that it had to abandon.
    begun: Reached | None = field(name="begun", default=None)
    # The last generation in which it lost touch with a peer.
    stuck: int = field(name="stuck", default=0)
    trouble: str = field(name="trouble", default="")  # and how
    # Asked to leave, it is out of every generation and its state is safe.
    left: bool = field(name="left", default=False)


class Member(Struct, frozen=True):
    slot: int = field(name="slot")
    attempt: int = field(name="attempt")
    address: Address = field(name="address")


class Commit(Struct, frozen=True, kw_only=True):
    """The end of a call. `rounds` and `generation` identify the state that it ended with."""

    rounds: int = field(name="rounds")
    generation: int = field(name="generation")
    leader: int = field(name="leader")


class View(Struct, frozen=True, kw_only=True):
    """The controller's account of a job, the same for all of its workers."""

    call: int = field(name="call", default=0)  # calls before this one are committed
    last_commit: Commit | None = field(name="last_commit", default=None)
    generation: int = field(name="generation", default=0)
    # Of that generation; none while the job cannot go on.
    members: tuple[Member, ...] = field(name="members", default=())
    # Generations up to this one must be abandoned at once.
    broken: int = field(name="broken", default=0)
    # Those that are, or will soon be, at work.
    slots: tuple[int, ...] = field(name="slots", default=())
    leaving: tuple[int, ...] = field(name="leaving", default=())
    # Who must save before leaving, since nobody who stays has the state.
    saver: int | None = field(name="saver", default=None)
    saved: int | None = field(name="saved", default=None)  # rounds in the latest save of this call
    # A gang's ranks, once all have called shoal.world().
    world: tuple[Address, ...] = field(name="world", default=())
    absent: tuple[int, ...] = field(name="absent", default=())  # ranks that ended before that
