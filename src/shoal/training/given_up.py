"""How a worker ends when it finds that the controller has given it up."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from shoal.protocol.handshake import Rejected
from shoal.util.notices import warn

# A refusal carries only its reason, which controllers of every release word like this.
_REASON = "given this worker up"


def is_given_up(error: BaseException) -> bool:
    return isinstance(error, Rejected) and _REASON in str(error)


@contextmanager
def leaving_if_given_up(slot: int) -> Iterator[None]:
    """Exit with one line, and no traceback, if the controller has given up the worker `slot`."""
    try:
        yield
    except Rejected as rejection:
        if not is_given_up(rejection):
            raise
        warn(f"worker {slot} was given up and replaced, and is leaving.")
        raise SystemExit(128 + signal.SIGTERM) from None
