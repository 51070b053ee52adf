"""A copy of a controller's state, which may be made while the controller runs."""

import os
import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from shoal.errors import InvalidArgument, Unavailable
from shoal.protocol import environment
from shoal.protocol.home import Home

# What the machines that have joined with `shoal join` need of the controller.
_JOINING = ("ray/token", "ray/invitations.json", "ray/machine")


def back_up(home: Home, destination: Path) -> None:
    """Make `destination` a new SHOAL_HOME with the database, tokens and checkpoints of `home`.

    It appears whole or not at all, and only its owner can read it.
    """
    if os.path.lexists(destination):
        raise InvalidArgument(f"{destination} exists. Name a new directory for the backup.")
    if destination.resolve().is_relative_to(home.root.resolve()):
        raise InvalidArgument(f"{destination} is inside {home.root}. Name a place outside it.")
    if not os.access(home.database, os.R_OK):
        raise Unavailable(
            f"there is no job database that you can read in {home.root}. Run this on the "
            f"controller's machine, under its account and with its {environment.HOME}."
        )
    try:
        with tempfile.TemporaryDirectory(prefix=".shoal-", dir=destination.parent) as scratch:
            copy = Home(Path(scratch, "home"))
            copy.root.mkdir(mode=0o700)
            _copy_database(home.database, copy.database)
            for folder, _, names in os.walk(home.checkpoints):
                for name in names:
                    saved = Path(folder, name)
                    _copy_file(saved, copy.root / saved.relative_to(home.root))
            _copy_file(home.token, copy.token)
            for name in _JOINING:
                _copy_file(home.root / name, copy.root / name)
            copy.root.rename(destination)
    except (OSError, sqlite3.Error) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise Unavailable(
            f"cannot back up {home.root} to {destination}: {cause}. Nothing was kept."
        ) from None


def _copy_database(source: Path, target: Path) -> None:
    target.touch(0o600)
    with (
        closing(sqlite3.connect(f"{source.as_uri()}?mode=ro", uri=True)) as live,
        closing(sqlite3.connect(target)) as copy,
    ):
        live.backup(copy)


def _copy_file(source: Path, target: Path) -> None:
    if not source.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):  # its job has ended meanwhile
        shutil.copy(source, target)
        with target.open("rb") as file:
            os.fsync(file.fileno())
