"""The workers of one generation, as a round sees them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from shoal.collective import Interrupt, Mesh
from shoal.collective.algorithms.reduction_order import ReductionPlan, plan_reduction
from shoal.errors import PeerLost
from shoal.training.context import call_user


@dataclass(frozen=True)
class WorkerGroup:
    mesh: Mesh
    generation: int
    plan: ReductionPlan
    interrupt: Interrupt
    wants_pause: Callable[[], bool]  # for the leader to ask as it ends a round
    call: Callable[..., Any] = call_user  # timed, so that slow and hung workers are seen

    @classmethod
    def alone(cls, partitions: int) -> Self:
        return cls(Mesh.alone(), 0, plan_reduction([0] * partitions, 0), Interrupt(), lambda: False)

    @property
    def is_leader(self) -> bool:
        return self.mesh.rank == self.plan.root

    def check(self) -> None:
        if self.interrupt.is_set():
            raise PeerLost(f"generation {self.generation} is over")


def gather(mesh: Mesh, message: bytes) -> list[bytes]:
    """Everybody's message on rank 0, and none elsewhere."""
    if mesh.rank == 0:
        return [message, *map(mesh.recv_message, range(1, mesh.size))]
    mesh.send_message(0, message)
    return []
