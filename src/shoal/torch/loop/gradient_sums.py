"""The sum of a pass's gradients over all workers, and how it becomes the parameters' `grad`."""

import math
from dataclasses import dataclass

import torch

from shoal.torch.loop.gradients import Gradients, reals


@dataclass(frozen=True)
class GradientSum:
    """The summed gradient of each parameter that any batch used.

    `rows` says which rows were used, for parameters that got only sparse gradients.
    """

    parameters: list[torch.Tensor]
    gradients: Gradients
    rows: dict[int, torch.Tensor]

    def norm(self) -> float:
        """Return the 2-norm. Each part's is taken on its parameter's device, however it came."""
        norms = [
            torch.linalg.vector_norm(in_memory_order(gradient).to(self.parameters[index].device))
            for index, gradient in sorted(self.gradients.items())
        ]
        return math.hypot(*map(float, norms))  # only now does the host wait for a GPU

    def set_grads(self, *, factor: float = 1, divisor: int = 1) -> None:
        """Set each parameter's `grad` to its sum, times `factor` and over `divisor`.

        A parameter that no batch used gets none, so that optimizers skip it.
        """
        for index, gradient in self.gradients.items():
            parameter = self.parameters[index]
            gradient = gradient.to(parameter.device)
            if factor != 1:
                gradient.mul_(factor)
            if divisor != 1:
                reals(gradient).div_(divisor)
            if index in self.rows:
                rows = self.rows[index].nonzero().flatten().to(gradient.device)
                parts = rows[None], gradient[rows], gradient.shape
                gradient = torch.sparse_coo_tensor(
                    *parts, device=gradient.device, is_coalesced=True, check_invariants=False
                )
            parameter.grad = gradient.to(parameter.dtype)


def in_memory_order(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.as_strided((gradient.numel(),), (1,))
