"""A callback with which the stock `Trainer` saves and requeues on a notice of preemption."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints, sort_checkpoints

from shoal.errors import ShoalError
from shoal.training.metrics.recording import log_numbers
from shoal.training.notice.listener import Listener
from shoal.training.notice.stopping import requeue
from shoal.util.notices import warn

# The first rank can finish a save while others still write. So a state with this key among its
# callbacks counts only beside the empty file, which is made once all have finished.
_KEY, _COMPLETE = "PreemptionCallback", "shoal_complete"
_REFUSED = {
    "save_only_model": "its checkpoints lack the optimizer",
    "ignore_data_skip": "it trains on an epoch's first batches again",
    "enable_jit_checkpoint": "its ranks do not agree on a step",
}


def last_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
    """Return the newest `checkpoint-N` folder that was saved to its end, or None."""
    for folder in reversed(sort_checkpoints(os.fspath(output_dir))):
        if _is_complete(Path(folder)):
            return str(folder)
        warn(f"{folder} was not saved to its end, so it is passed over.")
    return None


class PreemptionCallback(TrainerCallback):
    """A callback that, on notice, has all ranks save at the end of a step, and requeues the job.

    Outside a job the notice is SIGTERM, and the process exits with 143. In a job, the Trainer's
    logs become its metrics.
    """

    def __init__(self) -> None:
        self._listener: Listener | None = None
        self._limit: int | None = None
        self._saved_step = 0
        self._is_stopping = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        for name, reason in _REFUSED.items():
            if getattr(args, name):
                raise ShoalError(f"PreemptionCallback cannot work with {name}: {reason}. Unset it.")
        self._close(args)  # an earlier training may have ended with an exception
        self._listener, self._is_stopping = Listener(), False
        self._saved_step = state.global_step
        state.stateful_callbacks[_KEY] = {}
        # The Trainer would delete the checkpoint before while other ranks still write the new one.
        self._limit, args.save_total_limit = args.save_total_limit, None
        if state.global_step and args.dataloader_persistent_workers:
            # Persistent processes draw their seed once, which the saved generator is already past.
            loader = getattr(parts["train_dataloader"], "base_dataloader", None)
            if loader is not None and loader.generator is None:
                loader.generator = torch.Generator().manual_seed(args.seed + state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # A resumption from an epoch's last step would skip that epoch's evaluation.
        if state.epoch % 1:
            self._save_on_notice(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # A second save of one step would write over the only whole checkpoint.
        if state.global_step != self._saved_step:
            self._save_on_notice(args, state, control)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **parts: Any) -> None:
        if state.is_world_process_zero:
            log_numbers(logs, state.global_step)

    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._saved_step = state.global_step
        _in_any_rank(args, False)  # a barrier
        folder = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        if args.should_save and folder.is_dir():
            (folder / _COMPLETE).touch()
            if self._limit:
                _rotate(args.output_dir, self._limit, state)
        if self._is_stopping and not control.should_training_stop:
            _in_any_rank(args, False)  # a launcher ends all ranks once one has left
            self._close(args)
            requeue()

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        best = state.best_model_checkpoint
        if self._limit == 1 and best is not None and args.should_save:  # as the Trainer does
            for folder in sort_checkpoints(args.output_dir):
                if not Path(folder).samefile(best):
                    _remove(Path(folder))
        self._close(args)

    def _save_on_notice(self, args: Any, state: Any, control: Any) -> None:
        if self._listener is None or control.should_training_stop:
            return
        self._is_stopping = _in_any_rank(args, self._listener.has_notice())
        control.should_save |= self._is_stopping

    def _close(self, args: Any) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener, args.save_total_limit = None, self._limit


def _in_any_rank(args: Any, is_so: bool) -> bool:
    if args.world_size == 1 or not torch.distributed.is_initialized():
        return is_so
    count = torch.tensor(int(is_so), device=args.device)
    torch.distributed.all_reduce(count)
    return bool(count)


def _is_complete(folder: Path) -> bool:
    try:  # the first rank writes this file last
        state = json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return _KEY not in (state.get("stateful_callbacks") or {}) or (folder / _COMPLETE).exists()


def _rotate(output_dir: str, limit: int, state: Any) -> None:
    """Apply `save_total_limit`, without taking a later step's save that was cut short for newer."""
    for folder in map(Path, sort_checkpoints(output_dir)):
        step = folder.name.removeprefix(f"{PREFIX_CHECKPOINT_DIR}-")
        if step.isdecimal() and int(step) > state.global_step and not _is_complete(folder):
            _remove(folder)
    rotate_checkpoints(output_dir, limit, state.best_model_checkpoint, use_mtime=True)


def _remove(folder: Path) -> None:
    (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
