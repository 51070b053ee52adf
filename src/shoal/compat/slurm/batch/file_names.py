"""Slurm's file name patterns, as in --output=logs/%x-%j.out, and the opening of such files."""

import os
import re

from shoal.compat.slurm.batch.details import Details
from shoal.compat.slurm.syntax.ids import numeric_id
from shoal.records.arrays import base_id, index_of

_NO_INDEX = 4294967294
_MAX_WIDTH = 10
_FIELD = re.compile(r"%(\d*)(.?)", re.DOTALL)


def expand(
    pattern: str,
    *,
    job: str,
    name: str,
    user: str,
    host: str = "",
    node: int = 0,
    task: int = 0,
    step: int | None = None,
) -> str:
    """Return the path that a pattern stands for. `step` is None for the batch script."""
    if "\\" in pattern:
        return re.sub(r"\\(.?)", r"\1", pattern)
    index = index_of(job)
    numbers = {
        "j": numeric_id(job),
        "J": numeric_id(job),
        "A": int(base_id(job)),
        "a": _NO_INDEX if index is None else index,
        "b": (_NO_INDEX if index is None else index) % 10,
        "n": node,
        "t": task,
    } | ({} if step is None else {"s": step})
    words = {"x": name, "u": user, "N": host or "%N", "s": "batch", "%": "%"}

    def fill(field: re.Match[str]) -> str:
        width, letter = field.groups()
        if letter not in numbers:
            return words.get(letter, field[0])
        padded = str(numbers[letter]).zfill(min(int(width[:9] or 0), _MAX_WIDTH))
        return f"{padded}.{step}" if letter == "J" and step is not None else padded

    return _FIELD.sub(fill, pattern)


def script_patterns(details: Details, job: str) -> tuple[str, str, str]:
    """Return the patterns of a batch script's stdin, stdout and stderr, with their defaults."""
    stdout = details.stdout or ("slurm-%j.out" if index_of(job) is None else "slurm-%A_%a.out")
    stdin, stdout, stderr = (
        os.devnull if pattern.lower() == "none" else pattern
        for pattern in (details.stdin or os.devnull, stdout, details.stderr or stdout)
    )
    return stdin, stdout, stderr


def open_output(path: str, *, appends: bool) -> int:
    """Open an output file, making its folders, and return the descriptor.

    Every write goes to the file's end, since a script and its tasks may share one file.
    """
    if (folder := os.path.dirname(path)) and not os.path.exists(folder):
        os.makedirs(folder, exist_ok=True)
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if appends else os.O_TRUNC)
    return os.open(path, flags, 0o666)
