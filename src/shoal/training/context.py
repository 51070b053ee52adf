"""Calling the user's functions: what they may ask of `shoal.current()`, and their threads."""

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
    """Where a user's function is running.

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
    """Carries an error of the user's past the code that recovers from shoal's own."""

    def __init__(self, here: TaskContext, error: Exception) -> None:
        super().__init__(f"{here} raised {type(error).__name__}: {error}")
        error.add_note(f"shoal: raised by {here}")
        self.error = error


_here: ContextVar[TaskContext | None] = ContextVar("shoal.current", default=None)


def current() -> TaskContext:
    """Inside a function given to `iterate`: its `iteration`, `partition` and `rng`."""
    here = _here.get()
    if here is None:
        raise InvalidArgument(
            "shoal.current() works only inside the functions given to iterate or train, "
            "in the thread that they are called in."
        )
    return here


def is_inside_user_function() -> bool:
    return _here.get() is not None


def call_user(here: TaskContext, function: Callable[..., T], *arguments: Any) -> T:
    token = _here.set(here)
    try:
        return function(*arguments)
    except Exception as error:
        raise UserFault(here, error) from None
    finally:
        _here.reset(token)


@contextmanager
def fixed_threads(count: int) -> Iterator[None]:
    """Math libraries split sums by thread, so the count must not depend on the machine."""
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
