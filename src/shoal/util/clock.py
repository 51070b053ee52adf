"""The controller's clock, which measures limits, graces, usage and retention, and is never stepped.

It is the machine's monotonic clock, set to read Unix time when a database is first used. A step of
the wall clock changes only `offset`, which is added to every time that users see.
"""

import time
from functools import cache
from pathlib import Path

from msgspec import Struct, field

# A smaller difference between the two clocks may come from a delay between reading them.
_SMALLEST_STEP = 1.0

_origin = time.time() - time.monotonic()
_offset = 0.0


class Anchor(Struct, frozen=True):
    """What a controller stores so that the next one can continue its clock."""

    boot: str = field(name="boot")
    origin: float = field(name="origin")  # what the clock read when the monotonic one read 0
    offset: float = field(name="offset")
    at: float = field(name="at")  # what the clock read when this was stored


def now() -> float:
    """Return the controller's time in seconds. Add `offset()` to get Unix time."""
    return _origin + time.monotonic()


def offset() -> float:
    """Return by how many seconds the wall clock is ahead of `now`, which is 0 until it steps."""
    global _offset
    before, wall, after = now(), time.time(), now()
    is_precise = after - before < _SMALLEST_STEP / 100
    if is_precise and abs(wall - after - _offset) >= _SMALLEST_STEP:
        difference = round(wall - after, 3)
        _offset = difference if abs(difference) >= _SMALLEST_STEP else 0.0
    return _offset


def unix_now() -> float:
    """Return `now` as users see it, in Unix seconds."""
    return now() + offset()


def anchor() -> Anchor:
    return Anchor(_boot_id(), _origin, offset(), now())


def resume(stored: Anchor) -> None:
    """Continue the clock of an earlier controller.

    Across a reboot only the wall clock can tell how long that took, and it never counts below 0.
    """
    global _origin, _offset
    elapsed = time.monotonic()
    if stored.boot and stored.boot == _boot_id() and stored.origin + elapsed >= stored.at:
        _origin = stored.origin
    else:
        _origin = max(time.time() - stored.offset, stored.at) - elapsed
    _offset = stored.offset


@cache
def _boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""
