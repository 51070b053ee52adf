"""The record of a training job whose iterations have stopped finishing."""

from msgspec import Struct


class Stall(Struct, frozen=True, kw_only=True):
    """A training iteration that is taking unusually long, and the workers that hold it up."""

    since: float  # when the last iteration ended, in Unix seconds
    workers: tuple[int, ...]  # those that the others wait for
