"""The collectives that users call."""

import threading
from contextlib import suppress
from typing import Any, TypeVar

from numpy import ndarray

from shoal.collective.algorithms.consistency_check import NOTHING, Routine
from shoal.collective.algorithms.mesh_collectives import MeshCollectives
from shoal.collective.arguments import CallSignature, Checker
from shoal.collective.transport.base import Array
from shoal.collective.transport.mesh import Mesh
from shoal.errors import InvalidArgument, Mismatch, PeerLost, ShoalError

_A = TypeVar("_A")
_MOST_ROUTINES = 256


class Communicator:
    """Collective operations among the ranks of a mesh, which it takes over.

    Every rank makes the same calls in the same order, one at a time, and all get the same bits.
    Arguments are arrays of any layout, or whatever NumPy can view without a copy. `op` is one of
    sum, prod, min, max, and, or, xor.

    After `Mismatch` or `InvalidArgument` nothing was changed and the ranks are still in step.
    After any other error the communicator has failed for good, and its peers get `PeerLost`.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.rank = mesh.rank
        self.size = mesh.size
        self._mesh = mesh
        self._checker = Checker(mesh.rank, mesh.size)
        self._operations = MeshCollectives(mesh)
        self._routines: dict[tuple[object, ...], Routine] = {}
        self._busy = threading.Lock()
        self._ended: tuple[type[ShoalError], str] | None = None

    @classmethod
    def alone(cls) -> "Communicator":
        """A world of one rank."""
        return cls(Mesh.alone())

    def __repr__(self) -> str:
        return f"<Communicator: rank {self.rank} of {self.size}>"

    def allreduce(self, a: _A, op: str = "sum") -> _A:
        """Replace `a` with the reduction of every rank's, and return it."""
        self._call("allreduce", a, op, 0)
        return a

    def reduce(self, a: _A, op: str = "sum", root: int = 0) -> _A:
        """Like `allreduce` on `root`; the other ranks' arrays stay as they are."""
        self._call("reduce", a, op, root)
        return a

    def broadcast(self, a: _A, root: int = 0) -> _A:
        """Replace `a` with the root's, and return it."""
        self._call("broadcast", a, None, root)
        return a

    def allgather(self, a: Any) -> Array:
        """Return a new array of shape (size, *a.shape) with every rank's `a`."""
        gathered: Array = self._call("allgather", a, None, 0)
        return gathered

    def allgatherv(self, a: Any) -> tuple[Array, list[int]]:
        """Return every rank's `a` joined along axis 0, where they may differ, and each length."""
        data, lengths = self._call("allgatherv", a, None, 0)
        return data, lengths

    def reduce_scatter(self, a: Any, op: str = "sum") -> Array:
        """Return this rank's part of the reduction, cut along axis 0 as by `np.array_split`."""
        part: Array = self._call("reduce_scatter", a, op, 0)
        return part

    def barrier(self) -> None:
        """Return once every rank has called it."""
        self._call("barrier", NOTHING, None, 0)

    def close(self) -> None:
        """Leave. Ranks that still wait for this one get `PeerLost`."""
        self._end(InvalidArgument, "this communicator is closed")

    def _call(self, name: str, a: Any, op: Any, root: Any) -> Any:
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
            try:
                array, call = self._checker.check(name, a, op, root)
            except InvalidArgument as error:
                refusal = error
                # The others are waiting in this call: take part, and tell them why it fails.
                with suppress(Mismatch):
                    self._operations.barrier(
                        CallSignature.of(f"{name}, refused because {error}"), NOTHING
                    )
            else:
                if not is_plain:
                    return getattr(self._operations, name)(call, array)
                if len(self._routines) >= _MOST_ROUTINES:
                    self._routines.clear()
                routine = self._operations.routine(name, call, a)
                self._routines[name, a.dtype, a.shape, a.strides, op, root] = routine
                return routine(a)
        except Mismatch:
            raise
        except BaseException as error:
            # Data is half sent, so nothing that follows could be trusted.
            self._end(
                PeerLost,
                f"this communicator cannot be used since {name} failed with {error!r}",
            )
            raise
        finally:
            self._busy.release()
        raise refusal

    def _end(self, kind: type[ShoalError], message: str) -> None:
        self._ended = self._ended or (kind, message)
        self._routines.clear()  # they would keep the shared memory mapped
        self._mesh.close()
