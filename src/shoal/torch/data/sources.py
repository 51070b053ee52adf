"""Turns a user's loader into a source of batches, or says why it cannot be one."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from shoal.errors import InvalidArgument
from shoal.torch.data.attributes import reachable
from shoal.torch.data.batches import Batches
from shoal.torch.data.indexed import Indexed, Listed, Sampled
from shoal.torch.data.loader_process import sockets_of_script
from shoal.torch.data.plan import require_whole
from shoal.torch.data.streamed import Streamed
from shoal.util.notices import warn

_warn_once = cache(warn)  # `run.map` may take its loader in every epoch


def batches_of(loader: Any, seed: int) -> Batches:
    """Return the source for a `DataLoader`, a sequence of batches or a stream of them."""
    sockets_of_script()  # before a loop opens shoal's own
    loader, name = _without_bar(loader), type(loader).__name__
    if isinstance(loader, Batches):
        return loader
    if isinstance(loader, DataLoader):
        return _of_loader(loader, seed)
    if type(loader) in (list, tuple, range, torch.Tensor, np.ndarray):
        return Listed(loader)
    if isinstance(loader, IterableDataset):
        return _of_stream(loader, loader, seed)
    if isinstance(loader, Iterator):
        raise InvalidArgument(
            f"the loader is an iterator ({name}), which cannot start again for another epoch or "
            "after a failure. Pass the DataLoader itself, a list of batches, or an "
            "IterableDataset whose __iter__ makes the iterator."
        )
    if not isinstance(loader, str | bytes | Mapping | Set):
        if isinstance(loader, Sized) and hasattr(loader, "__getitem__"):
            return Indexed(loader, seed, len(loader))
        if isinstance(loader, Iterable):
            return _of_stream(loader, loader, seed)
    raise InvalidArgument(
        f"the loader must be a DataLoader, a sequence of batches or a stream, not a {name}."
    )


def _of_loader(loader: DataLoader[Any], seed: int) -> Batches:
    for method in ("__iter__", "_get_iterator"):
        if getattr(type(loader), method, None) is not getattr(DataLoader, method):
            raise InvalidArgument(
                f"{type(loader).__name__} overrides {method}, which Run would not call: it makes "
                "each batch from the loader's dataset, sampler and collate_fn. Pass a plain "
                "DataLoader, and move that code into its collate_fn or into the loop."
            )
    if not isinstance(loader.dataset, IterableDataset):
        return Sampled(loader, seed)
    if loader.num_workers > 1:
        _warn_once(
            f"a stream is read by one loader process, not {loader.num_workers}, since its batches "
            "would depend on their number. A map-style data set can use them all."
        )
    return _of_stream(loader, loader.dataset, seed)


def _of_stream(source: Any, stream: Any, seed: int) -> Batches:
    require_whole(stream)
    for _, found in reachable(stream):
        is_inner = isinstance(found, DataLoader) and found is not source
        if is_inner and (found.persistent_workers or not getattr(found, "in_order", True)):
            raise InvalidArgument(
                f"the {type(stream).__name__} holds a DataLoader with persistent_workers=True or "
                "in_order=False, whose batches a worker that joins could not repeat. Pass that "
                "DataLoader itself, or leave the option out."
            )
    return Streamed(source, seed)


def _without_bar(loader: Any) -> Any:
    tqdm = sys.modules.get("tqdm.std")
    if tqdm is None or not isinstance(loader, tqdm.tqdm):
        return loader
    _warn_once("a tqdm bar around the loader would not move. Put it around run.steps(...) instead.")
    loader.leave = False
    loader.close()
    return loader.iterable
