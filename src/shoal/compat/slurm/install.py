"""Writing Slurm's commands into a directory, as scripts that run this installation of shoal."""

import os
import shlex
import sys
from pathlib import Path

from shoal.compat.slurm import COMMANDS
from shoal.errors import InvalidArgument

_MARK = "# Written by `shoal slurm install`."
_LONGEST_SHEBANG = 127  # of Linux before 5.1
# A job's PYTHONPATH, PYTHONHOME and directory must not change which shoal an `srun` in it runs.
_FLAGS = "-EP"


def install(directory: Path) -> None:
    """Write every command into `directory`. Another program of such a name is never replaced."""
    if foreign := [name for name in COMMANDS if _is_foreign(directory / name)]:
        raise InvalidArgument(
            f"{directory} already has {', '.join(foreign)}, which shoal did not write. "
            "Choose another directory, and put it earlier on PATH."
        )
    directory.mkdir(parents=True, exist_ok=True)
    for name in COMMANDS:
        # Running jobs call these, so each is replaced in one step.
        draft = directory / f".{name}.{os.getpid()}"
        try:
            draft.write_bytes(os.fsencode(_script(name)))
            draft.chmod(0o755)
            draft.replace(directory / name)
        finally:
            draft.unlink(missing_ok=True)


def _is_foreign(path: Path) -> bool:
    if not path.is_file():
        return os.path.lexists(path)
    with path.open("rb") as file:
        return _MARK.encode() not in file.read(8192)


def _script(name: str) -> str:
    code = f"from shoal.cli.slurm import main; main({name!r})"
    shebang = f"#!{sys.executable} {_FLAGS}"
    # A shell is the last resort, since dash drops exported functions such as `module`.
    if len(shebang.split()) == 2 and len(os.fsencode(shebang)) <= _LONGEST_SHEBANG:
        return f"{shebang}\n{_MARK}\n{code}\n"
    return f'#!/bin/sh\n{_MARK}\nexec {shlex.join([sys.executable, _FLAGS, "-c", code])} "$@"\n'
