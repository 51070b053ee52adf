"""The communicator for arrays in host memory, which `shoal.world()` returns."""

from contextlib import suppress
from typing import Any

from numpy import ndarray

from shoal.collective.algorithms.consistency_check import NOTHING
from shoal.collective.algorithms.mesh_collectives import MeshCollectives
from shoal.collective.arguments import ArgumentChecker, CallSignature
from shoal.collective.base_communicator import BaseCommunicator
from shoal.collective.transport.base import Array
from shoal.collective.transport.mesh import Mesh
from shoal.errors import InvalidArgument, Mismatch


class Communicator(BaseCommunicator[Array]):
    """Collective operations among the ranks of a `Mesh`, which the communicator then owns.

    Every rank makes the same calls in the same order, one at a time, and all get bitwise identical
    results. Arguments are arrays of any layout, or whatever NumPy can view without a copy. `op` is
    one of sum, prod, min, max, and, or, xor.

    After `Mismatch` or `InvalidArgument` nothing was changed and the ranks are still in step. After
    any other error the communicator has failed for good, and its peers get `PeerLost`.
    """

    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh.rank, mesh.size)
        self._mesh = mesh
        self._checker = ArgumentChecker(mesh.rank, mesh.size)
        self._collectives = MeshCollectives(mesh)

    @classmethod
    def alone(cls) -> "Communicator":
        """Return a communicator with one rank, which opens no port."""
        return cls(Mesh.alone())

    def __repr__(self) -> str:
        return f"<Communicator: rank {self.rank} of {self.size}>"

    def _run(self, name: str, a: Any, op: Any, root: Any) -> Any:
        try:
            array, call = self._checker.check(name, a, op, root)
        except InvalidArgument as error:
            # The others are waiting in this call: take part, and tell them why it fails.
            with suppress(Mismatch):
                refusal = CallSignature.of(f"{name}, refused because {error}")
                self._collectives.barrier(refusal, NOTHING)
            return error
        if type(a) is not ndarray or not a.flags.carray or type(root) is not int:
            return getattr(self._collectives, name)(call, array)
        routine = self._collectives.routine(name, call, a)
        self._cache_routine(routine, name, a, op, root)
        return routine(a)

    def _is_fatal(self, name: str, error: BaseException) -> bool:
        return not isinstance(error, Mismatch)

    def _release(self) -> None:
        self._mesh.close()
