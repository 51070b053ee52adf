"""The checkpoints in a folder: which are whole, and a save that never shows half of one."""

import os
import shutil
import zipfile
from pathlib import Path

from lightning.pytorch import Trainer

from shoal.errors import ShoalError
from shoal.util.notices import warn

_PREFIX = "preempted-"
# What the sharded strategies write into a checkpoint's directory last: FSDP's, and DeepSpeed's.
_LAST_FILES = ("meta.pt", "latest")


def local_folder(folder: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(folder):
        raise ShoalError(f"{folder} is a URL. Name a directory that all the nodes share.")
    return Path(folder).expanduser().absolute()


def last_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    """Return the newest `.ckpt` in `folder` that is whole and can resume a fit, or None."""
    paths = [path for path in local_folder(folder).glob("*.ckpt") if path.exists()]
    for path in sorted(paths, key=lambda path: (path.stat().st_mtime_ns, path), reverse=True):
        if _can_resume(path):
            return str(path)
        warn(f"{path} was not saved to its end or has only weights, so it is passed over.")
    return None


def save(trainer: Trainer, folder: Path) -> None:
    """Save on all ranks under a passing name, rename it, and delete the preemptions' before it."""
    batches = trainer.fit_loop.epoch_loop.batch_progress.current.completed
    path = folder / f"{_PREFIX}epoch={trainer.current_epoch}-batch={batches}.ckpt"
    partial, strategy = path.with_suffix(".partial"), trainer.strategy
    if trainer.is_global_zero:
        _remove(partial)
    strategy.barrier()
    trainer.save_checkpoint(partial, weights_only=False)
    strategy.checkpoint_io.teardown()  # waits for an asynchronous save
    strategy.barrier()
    if trainer.is_global_zero:
        if path.is_dir():  # which a rename cannot replace
            path.replace(path.with_suffix(f".{os.getpid()}.partial"))
        partial.replace(path)
        for older in set(folder.glob(f"{_PREFIX}epoch=*")) - {path}:
            _remove(older)
    strategy.barrier()


def _can_resume(path: Path) -> bool:
    if path.is_dir():
        return path.name.startswith(_PREFIX) or any(
            _can_resume(last) if last.suffix else last.stat().st_size > 0
            for name in _LAST_FILES
            if (last := path / name).exists()
        )
    try:  # torch writes a zip file, whose index comes last
        with zipfile.ZipFile(path) as archive:
            pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            return any(b"lr_schedulers" in archive.read(name) for name in pickles)
    except zipfile.BadZipFile:
        return False


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
