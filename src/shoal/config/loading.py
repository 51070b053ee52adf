"""From a path to a checked Config."""

from pathlib import Path

from shoal.config.model import Config
from shoal.errors import ConfigError


def load_config(path: Path | None) -> Config:
    if path is None:
        return Config()
    raise ConfigError(f"{path}: config files cannot be read yet.")
