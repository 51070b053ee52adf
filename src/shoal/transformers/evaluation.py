"""An evaluation whose batches the workers share, and whose results the stock loop is shown."""

import copy
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin
from torch.utils.data import IterableDataset
from transformers.trainer_pt_utils import find_batch_size

from shoal.torch.adapters import overriding
from shoal.torch.data.batches import Batches
from shoal.torch.data.sources import batches_of
from shoal.torch.loop.loop import plain_copy
from shoal.torch.seeding import seed_globals
from shoal.torch.state.state_dict import from_plain

# Like `Loop.map`: takes a task, their count, their name, and `expect=`.
Share = Callable[..., list[Any]]

_AT_ONCE = 64  # batches whose results are exchanged together


def alone(task: Callable[[int], Any], count: int, name: str, *, expect: Any) -> list[Any]:
    """The `Share` of a worker that has nobody to share with."""
    expect(list(range(count)))
    return [from_plain(plain_copy(task(index), name)) for index in range(count)]


def source_of(loader: Any, seed: int) -> Batches:
    """Return the batches of a loader that Accelerate may have wrapped."""
    return batches_of(getattr(loader, "base_dataloader", loader), seed)


class Evaluation:
    """A stand-in for an evaluation's loader, whose batches have been predicted when they come."""

    def __init__(self, trainer: Any, loader: Any, share: Share, **options: Any) -> None:
        self._trainer, self._loader, self._share = trainer, loader, share
        self._predict = partial(trainer.prediction_step, **options)
        self._preprocess = trainer.preprocess_logits_for_metrics
        self._result: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Make the trainer's `prediction_step` return the result for the latest batch."""
        try:
            with overriding(
                self._trainer,
                prediction_step=lambda *_, **__: self._result,
                preprocess_logits_for_metrics=None,
            ):
                yield
        finally:
            self._trainer.callback_handler.eval_dataloader = self._loader

    def __iter__(self) -> Iterator[Any]:
        trainer, loader = self._trainer, self._loader
        # Accelerate learns from its loader how far to trim the last batch's repeated loss.
        is_tracked = issubclass(type(loader), DataLoaderStateMixin)
        if is_tracked:
            loader.begin()
        try:
            for is_last, (size, inputs, result) in self._results():
                seed_globals(trainer.args.seed, "metrics")
                if is_tracked and is_last:
                    loader.end_of_dataloader = True
                    if isinstance(loader.dataset, IterableDataset) and size is not None:
                        loader.remainder = size
                self._result = trainer._prepare_input(result)
                yield inputs or ({} if size is None else {"size": torch.empty(size, 0)})
        finally:
            if is_tracked:
                loader.end()

    def _results(self) -> Iterator[tuple[bool, Any]]:
        with closing(source_of(self._loader, self._trainer.args.seed)) as source:
            for span in source.spans(_AT_ONCE):
                task = partial(self._task, source, span.first)
                expect = partial(_expect, source, span.first)
                results = self._share(task, span.size, "prediction_step", expect=expect)
                for index, result in enumerate(results, 1):
                    yield span.ends_epoch and index == span.size, result

    def _task(self, source: Batches, first: int, index: int) -> Any:
        trainer, model = self._trainer, self._trainer.model
        inputs = trainer._prepare_input(source.get(0, first + index))
        seed_globals(trainer.args.seed, "prediction", first + index)
        size = find_batch_size(inputs)  # type: ignore[no-untyped-call]
        # Seq2SeqTrainer's first batch changes this, and each worker has another first batch.
        config = getattr(model, "generation_config", None)
        with overriding(config, **copy.deepcopy(vars(config))) if config else nullcontext():
            loss, logits, labels = self._predict(model, inputs)
        if logits is not None and self._preprocess is not None:
            logits = self._preprocess(logits, labels)
        is_wanted = "inputs" in trainer.args.include_for_metrics
        return size, dict(inputs) if is_wanted else None, (loss, logits, labels)


def _expect(source: Batches, first: int, indices: list[int]) -> None:
    source.expect(iter([(0, first + index) for index in indices]))
