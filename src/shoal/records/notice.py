"""The records with which the callers of `should_stop()` agree on the call at which they stop.

A *caller* is one process, which counts its calls. On a notice it reports its count, and promises
not to answer another call until the decision. The decision is a call that nobody has answered yet.
Both sides send their whole state, so a lost connection loses nothing.
"""

from msgspec import Struct, field

# Field names are spelt out so that renaming an attribute cannot change what is sent.


class Caller(Struct, frozen=True, kw_only=True):
    """A process's report on its calls of `should_stop()` and `requeue()`."""

    pid: int = field(name="pid")
    # The callers that its worker should have: more than one under a launcher such as torchrun.
    processes: int = field(name="processes", default=1)
    # The callers that a batch job should have in all, as its steps need not fill its nodes evenly.
    world_size: int = field(name="world_size", default=1)
    # The calls that it has answered, once it answers no more before the decision.
    promised: int | None = field(name="promised", default=None)
    was_told: bool = field(name="was_told", default=False)  # `should_stop()` has returned True
    requeues: bool = field(name="requeues", default=False)  # it has called `requeue()`


class Notice(Struct, frozen=True, kw_only=True):
    """What the controller tells a caller."""

    is_given: bool = field(name="is_given", default=False)
    # The decision: `should_stop()` returns True from this call on. The first call is number 1.
    stop_at_call: int | None = field(name="stop_at_call", default=None)
    # Its exit cannot make a launcher end a process that is still saving.
    may_leave: bool = field(name="may_leave", default=False)
