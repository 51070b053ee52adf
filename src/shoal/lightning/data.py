"""The loaders of a fit, made to give the same batches in every worker, whenever it joined."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.model_helpers import is_overridden

from shoal.lightning.refusals import refusal
from shoal.torch.adapters import overriding
from shoal.torch.data.batches import Batches, Span
from shoal.torch.data.generators import Generators
from shoal.torch.data.loader_process import forking_loaders
from shoal.torch.data.sources import batches_of
from shoal.torch.loop.loop import Loop
from shoal.torch.loop.step import StepBatches
from shoal.torch.seeding import seed_globals


class UnreadLoader:
    """A loader with its length and attributes, from which Lightning's fetcher gets nothing."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __getattr__(self, name: str) -> Any:
        if name == "loader":  # while it is being copied
            raise AttributeError(name)
        return getattr(self.loader, name)


class _Limited(Batches):
    """A source whose epochs end after `limit_train_batches`."""

    def __init__(self, source: Batches, limit: float) -> None:
        self._source, self._limit = source, limit
        self.length = None if source.length is None else int(limit)

    def span(self, epoch: int, first: int, most: int) -> Span:
        span = self._source.span(epoch, first, int(min(most, self._limit - first)))
        return span._replace(ends_epoch=span.ends_epoch or first + span.size >= self._limit)

    def get(self, epoch: int, index: int) -> Any:
        return self._source.get(epoch, index)

    def hold(self, span: Span) -> None:
        self._source.hold(span)

    def sample(self, span: Span) -> Any:
        return self._source.sample(span)

    def expect(self, upcoming: Iterator[tuple[int, int]]) -> None:
        self._source.expect(upcoming)

    def close(self) -> None:
        self._source.close()


class TrainingData:
    """The batches of the trainer's present loader, after Lightning's transfer hooks.

    A worker reads only its share, unless the user has a hook that is given every batch.
    """

    def __init__(self, trainer: Trainer, loop: Loop) -> None:
        self.loader = trainer.train_dataloader
        if not isinstance(self.loader, UnreadLoader):
            raise refusal("a collection of training loaders", "Join them in one data set")
        self._trainer, self._seed = trainer, loop.replica.options.seed
        self.source = _Limited(
            batches_of(self.loader.loader, self._seed), trainer.num_training_batches
        )
        self._share = StepBatches(self.source, loop)
        self.reads_all = _has_batch_hooks(trainer)
        self._expected: tuple[int, int] | None = None

    def begin(self, span: Span) -> None:
        if not self.reads_all:
            return
        if self._expected != (span.epoch, span.first):
            self.source.expect(self._from(span))
        self.source.hold(span)
        for index in range(span.first, span.first + span.size):  # in the order of the prefetch
            self.source.get(span.epoch, index)
        self._expected = _after(span)

    def get(self, span: Span, partition: int) -> Any:
        trainer = self._trainer
        if self.reads_all:
            batch = self.source.get(span.epoch, span.first + partition)
        else:
            batch = self._share.get(span, partition)
        seed_globals(self._seed, "training batch", span.epoch, span.first + partition)
        if batch is None:
            return None
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        return call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0)

    def _from(self, span: Span) -> Iterator[tuple[int, int]]:
        if (length := self.source.length) is not None:
            for epoch in count(span.epoch):
                first = span.first if epoch == span.epoch else 0
                yield from ((epoch, index) for index in range(first, length))


def validate(trainer: Trainer, run: Callable[[], Any], seed: int) -> Any:
    """Run a validation whose batches do not depend on those that this worker has run before."""
    validation, key = trainer.fit_loop.epoch_loop.val_loop, (seed, trainer.global_step)
    seed_globals(*key, "validation's loaders")
    validation.setup_data()
    if (loaders := validation._combined_loader) is None:
        return run()
    loaders.reset()  # persistent processes would go on drawing from where they were
    # Only `reset` starts loader processes. The user's steps may fork others.
    with overriding(validation, reset=forking_loaders()(validation.reset)):
        return Generators(*loaders.flattened).call((*key, "validation"), run)


def _after(span: Span) -> tuple[int, int]:
    return (span.epoch + 1, 0) if span.ends_epoch else (span.epoch, span.first + span.size)


def _has_batch_hooks(trainer: Trainer) -> bool:
    """Return whether any code but Lightning's own is given each training batch."""
    for hook in "on_train_batch_start", "on_train_batch_end":
        if is_overridden(hook, trainer.lightning_module, LightningModule):
            return True
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            # These two pass the batch on to a function of the user's.
            passes_on = hasattr(callback, "batch_size_fn") or hook in vars(callback)
            is_stock = getattr(type(callback), hook).__module__.startswith("lightning.")
            if passes_on or (not is_stock and is_overridden(hook, callback, Callback)):
                return True
    return False
