"""Checks on what users pass. Each returns the value in its plain form."""

import numbers
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shoal.errors import InvalidArgument

MAX_PARTITIONS = 1_000_000


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= least and (most is None or number <= most):
            return number
    limits = f"{least} or more" if most is None else f"from {least} to {most}"
    raise InvalidArgument(f"{name} must be a whole number, {limits}, not {value!r}.")


def seconds(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise InvalidArgument(f"{name} must be a number of seconds, 0 or more, not {value!r}.")
    return float(value)


def function(name: str, value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise InvalidArgument(f"{name} must be a function, not {type(value).__name__}.")
    return value  # type: ignore[no-any-return]


def folder(name: str, value: Any) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise InvalidArgument(f"{name} must be the path of a folder, not {value!r}.")
    return Path(value).expanduser().absolute()
