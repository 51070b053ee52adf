"""`shoal.log()`, and the same for the logs of shoal's own loops and of frameworks."""

import atexit
import math
import os
import sys
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from shoal.protocol import environment
from shoal.records.metrics import MAX_NAME_LENGTH, MAX_NAMES, MAX_STEP, is_name
from shoal.util.notices import warn

if TYPE_CHECKING:
    from shoal.training.metrics.sender import Sender

_lock = threading.RLock()
_sender: "Sender | None" = None
_is_exiting = False
_warned: set[str] = set()


def log(values: Mapping[str, Any] | None = None, /, *, step: Any = None, **named: Any) -> None:
    """Add numbers to the job's metrics: `log(loss=0.3)`, or `log({"val/loss": 0.4}, step=100)`.

    It never waits for the controller, and does nothing outside a job. What is not a single number
    is left out with a warning. A step that is logged again replaces the earlier value. Without
    `step`, it is that of the running `Run`, `train` or `iterate`, or else the name's next.
    """
    if environment.SECRET not in os.environ:
        return
    if values is not None and not isinstance(values, Mapping):
        _warn_once("values", "shoal.log takes names with its numbers, as in shoal.log(loss=0.3).")
        values = None
    every = {**values, **named} if values else named
    if step is None:
        step = every.pop("step", None)
    for name in _record(every, _loop_step() if step is None else step):
        got = every[name]
        kind = f"a {type(got).__name__}"
        kind += f" of shape {tuple(got.shape)}" if getattr(got, "shape", ()) else ""
        _warn_once(f"value {name}", f"shoal.log takes single numbers, but {name!r} is {kind}.")


def log_numbers(values: Mapping[str, Any], step: Any) -> None:
    """Log the single numbers among a framework's values, which may also hold text or tables."""
    if values and environment.SECRET in os.environ:
        _record(values, step)


@atexit.register
def flush() -> None:
    """Wait briefly until the controller has all that was logged, since the process is ending."""
    global _is_exiting
    _is_exiting = True
    if _sender is not None:
        _sender.flush()


def _record(values: Mapping[str, Any], step: Any) -> list[str]:
    """Pass the numbers on to the sender, and return the names of the other values."""
    numbers, others = {}, []
    for key, value in values.items():
        name = str(key)
        if not is_name(name):
            rule = f"a metric's name has 1 to {MAX_NAME_LENGTH} printable characters"
            _warn_once("name", f"{rule}, so {name[:40]!r} is left out.")
        elif (number := _number(value)) is None:
            others.append(key)
        else:
            numbers[name] = number
    if numbers and (sender := _sender or _open()):
        sender.add(numbers, None if step is None else _whole_step(step))
        if _is_exiting:  # a later exit handler is logging
            sender.flush()
    return others


def _number(value: Any) -> float | None:
    try:
        if hasattr(value, "item"):
            value = value.item()
        return None if isinstance(value, str | bytes) else float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
    except (TypeError, ValueError, RuntimeError):  # the last is torch's, for several numbers
        return None


def _whole_step(step: Any) -> int | None:
    number = _number(step)
    if number is not None and number.is_integer() and abs(number) <= MAX_STEP:
        return int(number)
    _warn_once("step", f"a metric's step is a whole number up to 2**53, so {step!r} is ignored.")
    return None


def _loop_step() -> int | None:
    # Importing the module would load NumPy, and no loop can be running without it.
    context = sys.modules.get("shoal.training.context")
    is_in_loop = context is not None and context.is_inside_user_function()
    return context.current().iteration if context and is_in_loop else None


def _open() -> "Sender | None":
    from shoal.training.metrics.sender import Sender

    global _sender
    with _lock:
        if _sender is None:
            # A script may have dropped some of the job's variables, or be unable to start a thread.
            try:
                _sender = Sender(_warn_once)
            except (KeyError, ValueError, RuntimeError) as error:
                _warn_once("open", f"this process cannot log metrics: {error!r}")
            # A forked child of multiprocessing ends without running exit handlers.
            if util := sys.modules.get("multiprocessing.util"):
                util.Finalize(None, flush, exitpriority=0)
        return _sender


def _warn_once(kind: str, message: str) -> None:
    if kind not in _warned and len(_warned) < MAX_NAMES:
        _warned.add(kind)
        warn(message)


def _after_fork() -> None:
    global _lock, _sender
    _lock = threading.RLock()
    if _sender is not None:
        _sender.disconnect()
        _sender = None


os.register_at_fork(after_in_child=_after_fork)
