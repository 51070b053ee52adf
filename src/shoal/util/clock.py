"""The controller's clock, from which time limits, graces and usage are measured."""

import time


def now() -> float:
    """Return the controller's time, in Unix seconds."""
    return time.time()
