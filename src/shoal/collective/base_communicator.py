"""The base class of the host, federated and GPU communicators."""

import threading
from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from numpy import ndarray

from shoal.collective.algorithms.consistency_check import NOTHING, Routine
from shoal.errors import InvalidArgument, PeerLost, ShoalError

_A = TypeVar("_A")
_New = TypeVar("_New")  # the type of the arrays that a communicator allocates for results
_MAX_ROUTINES = 256


class BaseCommunicator(ABC, Generic[_New]):
    """The seven collectives, the one-call-at-a-time lock, and the closed and failed states.

    A subclass checks arguments and moves the data in `_run`. It may also cache a routine, a
    function prepared for one kind of call, which then serves such calls in place of `_run`.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self._routines: dict[tuple[object, ...], Routine] = {}
        self._busy = threading.Lock()
        self._ended: tuple[type[ShoalError], str] | None = None  # what every later call raises

    def allreduce(self, a: _A, op: str = "sum") -> _A:
        """Replace `a` with the elementwise reduction of every rank's array, and return it."""
        self._call("allreduce", a, op, 0)
        return a

    def reduce(self, a: _A, op: str = "sum", root: int = 0) -> _A:
        """Reduce every rank's array into `a` on `root` only, and return `a`."""
        self._call("reduce", a, op, root)
        return a

    def broadcast(self, a: _A, root: int = 0) -> _A:
        """Replace `a` with the array of rank `root`, and return it."""
        self._call("broadcast", a, None, root)
        return a

    def allgather(self, a: Any) -> _New:
        """Return a new array of shape (size, *a.shape) with every rank's `a`."""
        gathered: _New = self._call("allgather", a, None, 0)
        return gathered

    def allgatherv(self, a: Any) -> tuple[_New, list[int]]:
        """Return every rank's `a` joined along axis 0, where they may differ, and each length."""
        joined, lengths = self._call("allgatherv", a, None, 0)
        return joined, lengths

    def reduce_scatter(self, a: Any, op: str = "sum") -> _New:
        """Return this rank's part of the reduction, cut along axis 0 as by `np.array_split`."""
        part: _New = self._call("reduce_scatter", a, op, 0)
        return part

    def barrier(self) -> None:
        """Block until every rank has called `barrier`. Work queued on a GPU is not waited for."""
        self._call("barrier", NOTHING, None, 0)

    def close(self) -> None:
        """Disconnect from the other ranks. Those still waiting for this one get `PeerLost`.

        Any thread may call this, and a call that another thread has in progress then ends.
        """
        self._end(InvalidArgument, "this communicator is closed")

    @abstractmethod
    def _run(self, name: str, a: Any, op: Any, root: Any) -> Any:
        """Check the arguments, run the collective `name`, and return its result.

        An error that is returned instead of raised reaches the caller too, and is never fatal.
        """

    @abstractmethod
    def _release(self) -> None:
        """Close the connections and free the buffers. This may be called more than once."""

    def _is_fatal(self, name: str, error: BaseException) -> bool:
        """Return whether `error`, raised in the collective `name`, fails the communicator."""
        return True

    def _call(self, name: str, a: Any, op: Any, root: Any) -> Any:
        # The lock and the cache are inline, since each Python call shows in a small collective.
        if self._ended:
            kind, message = self._ended
            raise kind(message)
        if not self._busy.acquire(False):
            raise InvalidArgument(
                "another thread is inside a call on this communicator. Make one call at a time."
            )
        try:
            # Programs repeat their calls, and one like an earlier one needs no checking again.
            is_plain = type(a) is ndarray and a.flags.carray and type(root) is int
            if is_plain and (op is None or type(op) is str):
                routine = self._routines.get((name, a.dtype, a.shape, a.strides, op, root))
                if routine is not None:
                    return routine(a)
            outcome = self._run(name, a, op, root)
        except BaseException as error:
            if self._is_fatal(name, error):
                # Data may be half sent, so the peers would misread whatever followed.
                self._end(
                    PeerLost, f"this communicator cannot be used since {name} failed with {error!r}"
                )
            raise
        finally:
            self._busy.release()
        if isinstance(outcome, ShoalError):
            raise outcome
        return outcome

    def _cache_routine(self, routine: Routine, name: str, a: Any, op: Any, root: int) -> None:
        """Use `routine` for later calls with these arguments and an array laid out like `a`."""
        if len(self._routines) >= _MAX_ROUTINES:
            self._routines.clear()
        self._routines[name, a.dtype, a.shape, a.strides, op, root] = routine

    def _end(self, kind: type[ShoalError], message: str) -> None:
        """Release everything, and make later calls raise this error unless one is set already."""
        self._ended = self._ended or (kind, message)
        self._routines.clear()  # they would keep the shared memory mapped
        self._release()
