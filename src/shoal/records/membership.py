"""The records that a training job's workers and the controller exchange to agree on membership.

Each `iterate` or `train` in a job's script is a *call*, and a *generation* is one numbered list of
the workers in a call. Fields named `rounds` count iterations.

Both sides send their whole state, never a change to it, so that a message lost with a connection is
made good by the next one.
"""

from msgspec import Struct, field

# Field names are spelt out so that renaming an attribute cannot change what is stored or sent.


class Address(Struct, frozen=True):
    """The address at which a worker listens for its peers.

    Workers with the same `machine` can share memory.
    """

    host: str = field(name="host")
    port: int = field(name="port")
    machine: str = field(name="machine")


class Reached(Struct, frozen=True):
    """A point in training: a number of iterations (`rounds`), in one generation of workers."""

    generation: int = field(name="generation")
    rounds: int = field(name="rounds")


class Presence(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A worker's report to the controller on its part in the job's training.

    It says which training call the worker is in, whether it is ready to join the others, and
    whether it holds the training state.
    """

    # Set once it has called shoal.world().
    world: Address | None = field(name="world", default=None)
    worlds: int = field(name="worlds", default=0)  # how many of its earlier processes did
    call: int = field(name="call", default=-1)  # the `iterate` call that it entered last
    # Set once it has loaded its data, and may be admitted to that call.
    ready: Address | None = field(name="ready", default=None)
    holds_state: bool = field(name="holds_state", default=False)
    # Set while it trains: the point from which it began.
    start: Reached | None = field(name="start", default=None)
    # Set while it iterates: the job's `round_timeout`.
    timeout: float | None = field(name="timeout", default=None)
    # The last iteration that it had to abandon.
    begun: Reached | None = field(name="begun", default=None)
    # The last generation in which it lost touch with a peer.
    stuck: int = field(name="stuck", default=0)
    trouble: str = field(name="trouble", default="")  # the error with which it lost touch
    # It was asked to leave and has: it is out of every generation and its state is safe.
    left: bool = field(name="left", default=False)


class Member(Struct, frozen=True):
    """One of the workers that train together, and the address at which its peers reach it."""

    slot: int = field(name="slot")
    attempt: int = field(name="attempt")
    address: Address = field(name="address")


class Commit(Struct, frozen=True, kw_only=True):
    """The record that an `iterate` or `train` call has finished, and which slot led it.

    `rounds` (iterations) and `generation` identify the state that it ended with.
    """

    rounds: int = field(name="rounds")
    generation: int = field(name="generation")
    leader: int = field(name="leader")


class View(Struct, frozen=True, kw_only=True):
    """The controller's description of a job's membership, sent alike to all of its workers."""

    call: int = field(name="call", default=0)  # calls before this one are committed
    last_commit: Commit | None = field(name="last_commit", default=None)
    generation: int = field(name="generation", default=0)
    # The workers of that generation; none while the job cannot go on.
    members: tuple[Member, ...] = field(name="members", default=())
    # Generations up to this one must be abandoned at once.
    broken: int = field(name="broken", default=0)
    # The slots whose workers are running or about to, and are not being stopped, node by node.
    slots: tuple[int, ...] = field(name="slots", default=())
    leaving: tuple[int, ...] = field(name="leaving", default=())
    # The slot that must checkpoint before it leaves, since no staying worker has the state.
    saver: int | None = field(name="saver", default=None)
    # Iterations in the latest checkpoint of this call.
    saved: int | None = field(name="saved", default=None)
    # A gang's ranks, once all have called shoal.world().
    world: tuple[Address, ...] = field(name="world", default=())
    absent: tuple[int, ...] = field(name="absent", default=())  # ranks that ended before that
