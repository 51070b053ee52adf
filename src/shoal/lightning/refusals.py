"""What `ElasticStrategy` refuses, because workers could not agree on it or hand it over."""

from collections.abc import Iterator

import torch
from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from shoal.errors import InvalidArgument

_CALLBACKS = (
    callbacks.BaseFinetuning,
    callbacks.BatchSizeFinder,
    callbacks.GradientAccumulationScheduler,
    callbacks.LearningRateFinder,
    callbacks.ModelPruning,
    callbacks.StochasticWeightAveraging,
)


def refusal(what: str, remedy: str = "Leave it out") -> InvalidArgument:
    return InvalidArgument(
        f"ElasticStrategy does not support {what}. {remedy}, or use another strategy with "
        "shoal.lightning.PreemptionCallback, which saves on notice of preemption."
    )


def check_trainer(trainer: Trainer) -> None:
    for what, remedy in _unsupported(trainer):
        raise refusal(what, remedy)


def check_optimizers(trainer: Trainer) -> None:
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in trainer.optimizers):
        raise refusal("LBFGS, which runs a step's batches many times", "Choose another optimizer")


def _unsupported(trainer: Trainer) -> Iterator[tuple[str, str]]:
    module = trainer.lightning_module
    if not module.automatic_optimization:
        yield "manual optimization", "Write the loop with shoal.torch.Run"
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        yield "training_step(dataloader_iter)", "Take a batch"
    if trainer._val_check_time_interval is not None:  # type: ignore[attr-defined]
        yield "a val_check_interval that is a time", "Give a number of batches"
    if trainer.reload_dataloaders_every_n_epochs > 1:  # type: ignore[attr-defined]
        yield "reload_dataloaders_every_n_epochs above 1", "Set it to 1"
    if isinstance(trainer.strategy._checkpoint_io, AsyncCheckpointIO):
        yield "AsyncCheckpointIO, whose save a new leader could not finish", "Leave it out"
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, _CALLBACKS):
            yield f"the callback {type(callback).__name__}", "Leave it out"
