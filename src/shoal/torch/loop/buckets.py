"""Groups gradients into flat buckets, the unit in which workers send them."""

from collections.abc import Iterable

import torch

from shoal.torch.loop.gradient_sums import in_memory_order
from shoal.torch.loop.gradients import Gradients, PartialSums, reals, summed_as

# As torch aligns a tensor of its own, so that no kernel can round differently for the total.
_ALIGNMENT = 64


class Bucket:
    """The places of some parameters' gradients, all of one dtype, in a flat tensor of reals."""

    def __init__(self, sums: PartialSums, dtype: torch.dtype) -> None:
        self.offsets: dict[int, int] = {}  # in elements of `dtype`, by the parameter's number
        self.nbytes = 0
        self._sums, self._dtype, self._length = sums, dtype, 0

    def add(self, index: int) -> None:
        step = _ALIGNMENT // self._dtype.itemsize
        self.offsets[index] = -(-self._length // step) * step
        self._length = self.offsets[index] + self._sums.parameters[index].numel()
        self.nbytes = self._length * self._dtype.itemsize

    def empty(self, device: torch.device) -> torch.Tensor:
        real = self._dtype.to_real()
        return torch.empty(self.nbytes // real.itemsize, dtype=real, device=device)

    def blank(self, device: torch.device) -> torch.Tensor:
        """Return a bucket of no gradients. Adding -0.0 changes no bit, where 0.0 would."""
        return self.empty(device).fill_(-0.0)

    def flat(self, gradients: Gradients, device: torch.device) -> torch.Tensor:
        """Return a bucket of these gradients. It shares the memory of one that fills it."""
        held = [index for index in self.offsets if index in gradients]
        if len(held) == len(self.offsets) == 1:
            return reals(in_memory_order(gradients[held[0]])).flatten().to(device)
        flat = self.blank(device)
        for index in held:
            self.view(flat, index).copy_(gradients[index])
        return flat

    def view(self, flat: torch.Tensor, index: int) -> torch.Tensor:
        """Return one parameter's part of a bucket, laid out like the parameter."""
        shape, strides = self._sums.parameters[index].shape, self._sums.strides[index]
        return flat.view(self._dtype).as_strided(shape, strides, self.offsets[index])


def make_buckets(sums: PartialSums, indices: Iterable[int], least_bytes: int) -> list[Bucket]:
    """Return buckets for these parameters, in the order in which a backward pass tends to end them.

    A gradient of `least_bytes` has a bucket of its own. Smaller ones share one until it has that.
    """
    buckets: list[Bucket] = []
    filling: dict[torch.dtype, Bucket] = {}
    for index in sorted(indices, reverse=True):
        parameter = sums.parameters[index]
        dtype = summed_as(parameter.dtype)
        if parameter.numel() * dtype.itemsize >= least_bytes:
            bucket = Bucket(sums, dtype)
        else:
            bucket = filling.pop(dtype) if dtype in filling else Bucket(sums, dtype)
        bucket.add(index)
        if bucket.nbytes >= least_bytes:
            buckets.append(bucket)
        else:
            filling[dtype] = bucket
    return buckets + list(filling.values())
