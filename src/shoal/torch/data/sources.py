"""Turns a user's loader into a source of batches."""

from typing import Any

from torch.utils.data import DataLoader

from shoal.torch.data.batches import Batches
from shoal.torch.seeding import seed_globals


def batches_of(loader: Any, seed: int) -> Batches:
    if isinstance(loader, Batches):
        return loader
    return _Loaded(loader, seed) if isinstance(loader, DataLoader) else _Listed(loader, seed)


class _Listed(Batches):
    """A sequence of batches."""

    def __init__(self, batches: Any, seed: int) -> None:
        self.length, self._batches, self._seed = len(batches), batches, seed

    def get(self, epoch: int, index: int) -> Any:
        return self._batches[index]


class _Loaded(Batches):
    """The batches of a `DataLoader` over a map-style data set."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self.length, self._loader, self._seed = len(loader), loader, seed
        self._plans: dict[int, list[Any]] = {}

    def get(self, epoch: int, index: int) -> Any:
        loader = self._loader
        if epoch not in self._plans:
            seed_globals(self._seed, "epoch", epoch)
            self._plans = {epoch: list(loader.batch_sampler or ())}
        seed_globals(self._seed, "batch", epoch, index)
        return loader.collate_fn([loader.dataset[row] for row in self._plans[epoch][index]])
