"""Checks of a collective's arguments that one rank can make before anything is sent."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor

from shoal.collective.algorithms.large_messages import split_at
from shoal.collective.transport.base import Array
from shoal.torch.backend.errors import InvalidArgument


def only(tensors: Sequence[Tensor] | Tensor) -> Tensor:
    """Return the single tensor of an argument that is a tensor or a list of one."""
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise InvalidArgument(
            f"the shoal backend takes one tensor from each rank, not {len(tensors)}. "
            "Make a call for each."
        )
    return tensors[0]


def only_list(lists: Sequence[Any]) -> Sequence[Tensor]:
    """Return a list of tensors, whether it is wrapped in another list, as torch does, or not."""
    return lists[0] if len(lists) == 1 and not isinstance(lists[0], Tensor) else lists


def root(rank: int, size: int) -> int:
    if not 0 <= rank < size:
        raise InvalidArgument(f"the root must be a rank from 0 to {size - 1}, not {rank}")
    return rank


def peer(other: int, rank: int, size: int) -> None:
    if other == rank or not 0 <= other < size:
        raise InvalidArgument(
            f"rank {rank} of {size} cannot send to or receive from rank {other}. "
            "Name another rank of the group."
        )


def same_dtype(name: str, tensors: Sequence[Tensor], like: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != like.dtype:
            raise InvalidArgument(f"{name} needs one dtype, not {like.dtype} and {tensor.dtype}")


def parts(
    name: str, tensors: Sequence[Tensor], mine: Tensor, size: int, rank: int | None = None
) -> None:
    """Raise unless each rank has a tensor of `mine`'s dtype, and this rank's is of its size."""
    if len(tensors) != size:
        raise InvalidArgument(f"{name} needs a list of {size} tensors, not of {len(tensors)}")
    same_dtype(name, tensors, mine)
    if rank is not None and tensors[rank].numel() != mine.numel():
        raise InvalidArgument(
            f"in {name}, rank {rank}'s tensor has {mine.numel()} elements, but its place in the "
            f"list has {tensors[rank].numel()}. Make them match."
        )


def whole(name: str, tensor: Tensor, part: Tensor, size: int) -> None:
    """Check that `tensor` has the dtype of `part`, and `size` times as many elements."""
    same_dtype(name, [tensor], part)
    if tensor.numel() != size * part.numel():
        raise InvalidArgument(
            f"{name} needs a tensor of {size} x {part.numel()} elements, not of {tensor.numel()}"
        )


def split(flat: Array, tensor: Tensor, rows: Sequence[int], size: int) -> dict[int, Array]:
    """Split `flat`, the data of `tensor`, into each rank's `rows`; evenly if `rows` is empty."""
    length = len(tensor) if tensor.dim() else 1
    shares = list(rows) or [length // size] * size
    if len(shares) != size or sum(shares) != length or min(shares) < 0:
        raise InvalidArgument(
            f"all_to_all_single cannot split {length} rows among {size} ranks "
            f"{f'as {shares}' if rows else 'evenly'}. Give {size} sizes that add up to {length}."
        )
    row = len(flat) // max(length, 1)
    return dict(enumerate(split_at(flat, [row * end for end in accumulate(shares, initial=0)])))
