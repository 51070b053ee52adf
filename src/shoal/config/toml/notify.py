"""Reading the [notify] table."""

import os
from pathlib import Path

from shoal.config import values
from shoal.config.error_messages import shown
from shoal.config.model import Notify
from shoal.config.toml.table import read_table
from shoal.errors import ConfigError


def _command(value: object) -> tuple[str, ...]:
    words = value if isinstance(value, list) else []
    if not (words and words[0] and all(isinstance(w, str) and "\0" not in w for w in words)):
        raise ConfigError(
            f"this is {shown(value)}. List a program and its arguments, as in "
            '["python3", "notify.py"].'
        )
    return tuple(words)


def read_notify(table: object, directory: Path) -> Notify | None:
    """Return the settings in the [notify] table of a config in `directory`. None if it is empty."""
    given = read_table("notify", table, {"command": _command, "timeout": values.duration(0.1)})
    if given and "command" not in given:
        raise ConfigError("notify: there is no command. Add one, or remove this table.")
    return Notify(directory=os.path.abspath(directory), **given) if given else None
