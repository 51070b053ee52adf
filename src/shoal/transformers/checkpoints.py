"""The `checkpoint-N` folders: which are complete, and the file that makes a resumption exact."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, sort_checkpoints

from shoal.errors import CheckpointError
from shoal.transformers.entries import Counters, jsonable, keyed_callbacks
from shoal.util.notices import warn

_NOTES, _VERSION = "shoal_state.json", 1

# An epoch, its next batch, and whether all its batches are used but its end is still to come.
Place = tuple[int, int, bool]


def begin_folder(trainer: Any, batches: int | None, place: Place) -> None:
    """Make this step's folder anew, with what a stock checkpoint lacks for the same bits and logs.

    `batches` is the length of an epoch, or None for a stream.
    """
    folder = Path(trainer.args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}")
    (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    notes = {
        "version": _VERSION,
        "counters": Counters(trainer).values(),
        "data": [batches, trainer.args.gradient_accumulation_steps],
        "place": place,
        "callbacks": {
            key: callback.state().get("attributes", {})
            for key, callback in keyed_callbacks(trainer)
            if isinstance(callback, ExportableState)
        },
    }
    (folder / _NOTES).write_text(json.dumps(notes, default=jsonable))


def resume(trainer: Any, folder: str, batches: int | None) -> Place:
    """Load a folder of the elastic or the stock Trainer, and return where the training goes on."""
    require_visible(folder)
    notes = _read_notes(folder)
    trainer._load_from_checkpoint(folder)
    trainer._load_optimizer_and_scheduler(folder)
    trainer._load_scaler(folder)
    partitions, most = trainer.args.gradient_accumulation_steps, trainer.state.max_steps
    in_epoch = -(-batches // partitions) if batches else most
    epoch, batch = trainer._init_training_state(
        most, in_epoch, trainer.state.num_train_epochs, folder, None
    )
    state, is_ending = trainer.state, False
    trainer._initial_global_step = trainer._globalstep_last_logged = state.global_step
    trainer._initial_num_input_tokens_seen = state.num_input_tokens_seen
    if notes:
        Counters(trainer).load(notes["counters"], set())
        if notes["data"] == [batches, partitions] and not trainer.args.ignore_data_skip:
            epoch, batch, is_ending = notes["place"]
        for key, callback in keyed_callbacks(trainer):
            vars(callback).update(notes["callbacks"].get(key, {}))
        # The last step was saved before its epoch's end, which may log and evaluate.
        is_ending |= batch > 0 and state.global_step >= most
    return epoch, batch, is_ending


def _read_notes(folder: str) -> dict[str, Any] | None:
    """Return what `begin_folder` wrote, or None for a checkpoint of the stock Trainer."""
    path = Path(folder, _NOTES)
    if not path.exists():
        return None
    try:
        notes: dict[str, Any] = json.loads(path.read_text())
        if notes["version"] != _VERSION:
            raise ValueError(f"it has version {notes['version']}, and this shoal reads {_VERSION}")
    except (ValueError, LookupError, TypeError) as error:
        raise CheckpointError(
            f"cannot read {path}: {error}. Delete it to resume as the stock Trainer would."
        ) from None
    return notes


def to_resume(wanted: Any, output_dir: str) -> str | None:
    """Return the folder for `resume_from_checkpoint`, passing over saves that were cut short."""
    if not wanted:
        return None
    if wanted is True:
        folders = sort_checkpoints(output_dir)
        if not folders:
            raise CheckpointError(
                f"No valid checkpoint found in output directory ({output_dir}). To resume only if "
                "there is one, pass transformers.trainer_utils.get_last_checkpoint(output_dir)."
            )
    else:
        folders = sort_checkpoints(str(Path(wanted).parent))
        if (wanted := str(Path(wanted))) not in folders:
            return str(wanted)
        folders = folders[: folders.index(wanted) + 1]
    for folder in reversed(folders):
        if _is_complete(folder):
            return str(folder)
        warn(f"{folder} was not saved to its end, so the training resumes from before it.")
    return None


def require_visible(folder: str) -> None:
    if not _is_complete(folder):
        raise CheckpointError(
            f"this worker finds no complete checkpoint in {folder}. Check the path. On several "
            "nodes, output_dir must be a directory that they share."
        )


def _is_complete(folder: str) -> bool:
    try:  # the stock Trainer writes this file last
        json.loads(Path(folder, TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    return True
