"""The earlier checkpoints that stay beside the newest, as `call-N.step-S.safetensors`."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from shoal.training.checkpoint.file_format import read_summary
from shoal.util.durability import sync
from shoal.util.notices import warn


class KeptCheckpoints:
    """Copies of what the checkpoint at `path` was, of which the latest `count` stay.

    They are copies, since a hard link is missing on some file systems, and a rename would leave a
    moment without a checkpoint at `path`.
    """

    def __init__(self, path: Path, count: int) -> None:
        self._path, self._count = path, count
        self._has_warned = False

    def add(self, spare: Path) -> None:
        """Copy the checkpoint by way of the file `spare`. A failure must not hold up a new one."""
        if not self._count:
            return
        try:
            shutil.copyfile(self._path, spare)
            sync(spare)
            if summary := read_summary(spare):
                spare.replace(self._path.with_suffix(f".step-{summary.rounds}.safetensors"))
        except FileNotFoundError:  # there is none yet, or another writer has overtaken this one
            pass
        except OSError as error:
            if not self._has_warned:
                warn(f"could not keep a copy of {self._path} before replacing it: {error}")
            self._has_warned = True
        finally:
            with suppress(OSError):
                spare.unlink()

    def prune(self, rounds: int) -> None:
        """Delete all but the latest of those before the newest, which has `rounds` iterations."""
        if self._count:
            with suppress(OSError):
                earlier = [file for step, file in self._listed() if step < rounds]
                for file in earlier[: -self._count]:
                    file.unlink(missing_ok=True)

    def advice(self) -> str | None:
        """Return a sentence on how to go on from the latest, if there is one."""
        with suppress(OSError):
            for step, file in self._listed()[-1:]:
                return f"To go on from step {step}, rename {file} to {self._path.name}."
        return None

    def _listed(self) -> list[tuple[int, Path]]:
        pattern = re.compile(rf"{self._path.stem}\.step-(\d+)\.safetensors")
        files = self._path.parent.iterdir()
        return sorted((int(m[1]), file) for file in files if (m := pattern.fullmatch(file.name)))
