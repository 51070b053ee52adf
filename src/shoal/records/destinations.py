"""The record of a destination: a name that the config gives to a queue, a node label or both."""

from msgspec import Struct


class Destination(Struct, frozen=True):
    """Where a job goes. None leaves the queue, or the label, to the usual default."""

    queue: str | None = None
    label: str | None = None
