"""The group of connected workers that runs an iteration together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from shoal.collective import Interrupt, Mesh
from shoal.collective.algorithms.reduction_order import ReductionPlan, plan_reduction
from shoal.errors import PeerLost
from shoal.training.context import call_user


@dataclass(frozen=True)
class WorkerGroup:
    """One generation of workers as one of them sees it: its connections and reduction plan."""

    mesh: Mesh
    generation: int
    plan: ReductionPlan
    interrupt: Interrupt
    wants_pause: Callable[[], bool]  # the leader calls it at the end of each iteration
    call: Callable[..., Any] = call_user  # runs a user's function, timed by any watchdog

    @classmethod
    def alone(cls, partitions: int) -> Self:
        return cls(Mesh.alone(), 0, plan_reduction([0] * partitions, 0), Interrupt(), lambda: False)

    @property
    def is_leader(self) -> bool:
        return self.mesh.rank == self.plan.root

    def check(self) -> None:
        """Raise `PeerLost` if this generation has been interrupted."""
        if self.interrupt.is_set():
            raise PeerLost(f"generation {self.generation} is over")


def gather(mesh: Mesh, message: bytes) -> list[bytes]:
    """Gather every rank's message on rank 0. Other ranks get an empty list."""
    if mesh.rank == 0:
        return [message, *map(mesh.recv_message, range(1, mesh.size))]
    mesh.send_message(0, message)
    return []
