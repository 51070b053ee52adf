"""The context in which the user's functions run: `shoal.current()`, errors and thread counts."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from shoal.errors import InvalidArgument

T = TypeVar("T")

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class TaskContext:
    """The iteration and partition that a user's function is running for.

    `iteration` counts from 0. It is None in `load`, whose result must not depend on when a worker
    happens to take a partition. `partition` is None in `update` and in a reducer.
    """

    __slots__ = ("_function", "_rng", "_seed", "iteration", "partition")

    def __init__(self, function: str, seed: int, iteration: int | None, partition: int | None):
        self.iteration = iteration
        self.partition = partition
        self._function = function
        self._seed = seed
        self._rng: np.random.Generator | None = None

    @property
    def rng(self) -> "np.random.Generator":
        """A generator that depends only on the seed, the iteration and the partition."""
        if self._rng is None:
            key = [0 if index is None else index + 1 for index in (self.iteration, self.partition)]
            self._rng = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))
        return self._rng

    def __str__(self) -> str:
        partition = "" if self.partition is None else f" for partition {self.partition}"
        iteration = "" if self.iteration is None else f" in iteration {self.iteration}"
        return f"{self._function}{partition}{iteration}"


class UserFault(Exception):
    """Wraps an exception from a user's function, so that fault recovery does not catch it."""

    def __init__(self, context: TaskContext, error: Exception) -> None:
        super().__init__(f"{context} raised {type(error).__name__}: {error}")
        error.add_note(f"shoal: raised by {context}")
        self.error = error


_current_context: ContextVar[TaskContext | None] = ContextVar("shoal.current", default=None)


def current() -> TaskContext:
    """Return the `iteration`, `partition` and `rng` of a function run by `iterate` or `train`."""
    context = _current_context.get()
    if context is None:
        raise InvalidArgument(
            "shoal.current() works only inside the functions given to iterate or train, or the "
            "loop of a Run, in the thread that they are called in."
        )
    return context


def set_current(context: TaskContext | None) -> None:
    """Set `shoal.current()` for the body of a user's loop, which no function of shoal's wraps."""
    _current_context.set(context)


def is_inside_user_function() -> bool:
    return _current_context.get() is not None


def call_user(context: TaskContext, function: Callable[..., T], *arguments: Any) -> T:
    """Call a user's function with `shoal.current()` set, wrapping its errors in `UserFault`."""
    token = _current_context.set(context)
    try:
        return function(*arguments)
    except Exception as error:
        raise UserFault(context, error) from None
    finally:
        _current_context.reset(token)


def unwrapping(function: Callable[[], T]) -> T:
    """Call a function that calls the user's, and raise their errors as they were raised."""
    try:
        return function()
    except UserFault as fault:
        error = fault.error
    raise error


@contextmanager
def fixed_threads(count: int) -> Iterator[None]:
    """Set the thread count of torch and the math libraries inside the block.

    They split sums by thread, so results would otherwise depend on the machine's core count.
    """
    with ExitStack() as restore:
        # The variables are for libraries that a user's function is the first to import.
        for name in _THREAD_VARIABLES:
            if name in os.environ:
                restore.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                restore.callback(os.environ.pop, name, None)
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_num_threads, torch.get_num_threads())
        restore.enter_context(threadpool_limits(limits=count))
        if torch:
            torch.set_num_threads(count)
        os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(count)))
        yield
