"""The `checkpoint-N` folders: which are complete, and the file that makes a resumption exact."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, sort_checkpoints

from shoal.errors import CheckpointError
from shoal.util.notices import warn

_NOTES, _VERSION = "shoal_state.json", 1


def begin_folder(output_dir: str, step: int, notes: dict[str, Any]) -> None:
    """Make a step's folder anew, without what a save that was cut short has left in it."""
    folder = Path(output_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}")
    (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _NOTES).write_text(json.dumps({"version": _VERSION, **notes}))


def read_notes(folder: str) -> dict[str, Any] | None:
    """Return what `begin_folder` was given, or None for a checkpoint of the stock Trainer."""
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
