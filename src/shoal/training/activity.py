"""Telling from a thread's stack whether it works or waits for others, at no cost to the thread."""

import sys
from types import FrameType

from shoal.training.context import call_user

_WAITING_MODULES = "shoal.collective.", "shoal.torch.loop.overlap"


def is_waiting_for_peers(thread: int) -> bool:
    """Return whether a thread is in a collective, and not in a user's function that one called."""
    frame: FrameType | None = sys._current_frames().get(thread)
    while frame is not None and frame.f_code is not call_user.__code__:
        if str(frame.f_globals.get("__name__")).startswith(_WAITING_MODULES):
            return True
        frame = frame.f_back
    return False
