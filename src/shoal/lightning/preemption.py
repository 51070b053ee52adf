"""A callback with which stock Lightning saves and requeues on a notice of preemption.

Lightning has no hook between two batches, where the validation and the schedulers of the one are
over and the other is not yet read. So the callback wraps three methods of the fit's loops.
"""

import io
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from shoal.errors import CheckpointError, ShoalError
from shoal.lightning import saves
from shoal.lightning.metrics import forward_logs
from shoal.lightning.resumption import Resumption
from shoal.training.notice.listener import Listener
from shoal.training.notice.stopping import requeue
from shoal.util.notices import warn

_KEY, _VERSION = "shoal_preemption", 1


class PreemptionCallback(Callback):
    """A callback that, on notice, saves into `folder` between two optimizer steps, and requeues.

    It also makes a resumption go on inside its epoch. Outside a job the notice is SIGTERM, and the
    process exits with 143. In a job, Lightning's logs become its metrics.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = saves.local_folder(folder)
        self._fit: _Fit | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        forward_logs(trainer)
        if stage != "fit":
            return
        if any(kind.__name__ == "ElasticStrategy" for kind in type(trainer.strategy).__mro__):
            raise ShoalError("ElasticStrategy saves by itself. Remove the PreemptionCallback.")
        if is_param_in_hook_signature(pl_module.training_step, "dataloader_iter", explicit=True):
            raise ShoalError(
                "PreemptionCallback cannot tell how many batches a training_step with "
                "dataloader_iter has used. Take a batch, or call shoal.should_stop() yourself."
            )
        self.folder.mkdir(parents=True, exist_ok=True)
        self._close()
        self._fit = _Fit(trainer, partial(saves.save, trainer, self.folder))

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Any) -> None:
        if self._fit is not None:
            self._fit.load(checkpoint.get(_KEY))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Any) -> None:
        if self._fit is not None:
            checkpoint[_KEY] = self._fit.dump()

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None:
            self._fit.listener.take_signal()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None:
            self._fit.start()

    def on_train_batch_end(self, trainer: Trainer, *arguments: Any, **options: Any) -> None:
        if self._fit is not None:
            self._fit.resumption.add_sums()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if self._fit is not None:
            trainer._signal_connector.teardown()  # or it would put this fit's handler back
        self._close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._close()

    def _close(self) -> None:
        if self._fit is not None:
            self._fit.close()
            self._fit = None


class _Fit:
    """The callback's part in one call of `fit`."""

    def __init__(self, trainer: Trainer, save: Callable[[], None]) -> None:
        self.listener, self.resumption = Listener(), Resumption(trainer)
        self._trainer, self._save, self._loop = trainer, save, trainer.fit_loop.epoch_loop
        self._saved: dict[str, Any] | None = None
        self._is_resuming = self._is_stopping = False
        self._step_before_batch = -1
        self._wrapped: list[tuple[Any, str, Callable[..., None]]] = [
            (trainer.fit_loop, "_load_combined_loader_states", self._open_loader),
            (self._loop, "on_run_start", self._begin_epoch),
            (self._loop, "advance", self._advance),
        ]
        for loop, name, wrapper in self._wrapped:
            setattr(loop, name, partial(wrapper, getattr(loop, name)))

    def close(self) -> None:
        for loop, name, _ in self._wrapped:
            delattr(loop, name)
        self.listener.close()

    def start(self) -> None:
        # Lightning's handler broadcasts inside the signal, and stops inside an accumulation.
        self.listener.take_signal()
        if self._saved is not None:
            self.resumption.restore_generators(self._saved)

    def dump(self) -> dict[str, Any]:
        """Return every rank's resumption. It is a collective, as saving a checkpoint is."""
        buffer = io.BytesIO()
        torch.save(self.resumption.capture() | {"is_between_batches": self._is_stopping}, buffer)
        own = torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)
        sizes = [int(size) for size in self._gather(torch.tensor(len(own)))]
        rows = self._gather(torch.nn.functional.pad(own, (0, max(sizes) - len(own))))
        ranks = zip(rows, sizes, strict=True)
        return {"version": _VERSION, "ranks": [row[:size].clone() for row, size in ranks]}

    def load(self, dumped: dict[str, Any] | None) -> None:
        self._is_resuming, trainer = True, self._trainer
        if dumped is None:
            return
        if dumped["version"] != _VERSION:
            raise CheckpointError("a later release of shoal saved this checkpoint. Upgrade shoal.")
        if len(ranks := dumped["ranks"]) != trainer.world_size:
            warn(f"the checkpoint is of {len(ranks)} ranks, so its epoch's batches may repeat.")
            return
        own = io.BytesIO(ranks[trainer.global_rank].cpu().numpy().tobytes())
        self._saved = torch.load(own, map_location="cpu", weights_only=True)

    def _gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        if self._trainer.world_size == 1:
            return [own]
        own = own.to(self._trainer.strategy.root_device)
        gathered = [torch.empty_like(own) for _ in range(self._trainer.world_size)]
        torch.distributed.all_gather(gathered, own)
        return [tensor.cpu() for tensor in gathered]

    def _open_loader(self, load_states: Callable[[], None]) -> None:
        if self._saved is None or self._keeps_its_place():
            load_states()
        else:
            self._trainer.fit_loop._combined_loader_states_to_load = []
        self.resumption.note_opening(is_first=True)

    def _begin_epoch(self, begin: Callable[[Any], None], fetcher: Any) -> None:
        trainer, loop, saved = self._trainer, self._loop, self._saved
        is_resuming, self._is_resuming, self._saved = self._is_resuming, False, None
        self.resumption.forget_sums()
        if trainer.current_epoch > 0 and not is_resuming:
            self.resumption.note_opening(is_first=False)
        begin(fetcher)
        if not is_resuming:
            return
        used = loop.batch_progress.current.completed
        if saved is not None and (used or saved["is_between_batches"]):
            is_over = loop._num_ready_batches_reached()
            must_read = not is_over and not self._keeps_its_place()
            self.resumption.restore_epoch(saved, fetcher, must_read)
            # A loop that is restarting skips a validation, and the epoch's plateau schedulers.
            if not is_over:
                trainer.fit_loop._restarting = False
            if saved["is_between_batches"]:
                for restarted in (trainer.fit_loop, loop, loop.val_loop):
                    restarted.on_iteration_done()
        elif not used and not self._keeps_its_place():
            # Lightning opened the loader before it told the sampler the epoch.
            self.resumption.note_opening(is_first=False)
            iter(fetcher)

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        trainer = self._trainer
        self.resumption.note_reading()
        if self._is_between_steps() and trainer.strategy.reduce_boolean_decision(
            self.listener.has_notice(), all=False
        ):
            self._is_stopping = True
            self._save()
            requeue()
        self._step_before_batch = trainer.global_step
        advance(fetcher)

    def _is_between_steps(self) -> bool:
        loop = self._loop
        if loop.batch_progress.current.ready == 0:
            return True
        # A module that optimizes by hand shows the end of an accumulation only by taking a step.
        has_stepped = self._step_before_batch not in (-1, self._trainer.global_step)
        return has_stepped and not loop._should_accumulate()

    def _keeps_its_place(self) -> bool:
        combined = self._trainer.fit_loop._combined_loader
        loaders = [] if combined is None else combined.flattened
        return all(hasattr(loader, "load_state_dict") for loader in loaders)
