"""From a path to a checked Config."""

import codecs
from pathlib import Path

from shoal.config.error_messages import at
from shoal.config.files import parse_properties, parse_toml, read_bytes
from shoal.config.model import Config
from shoal.config.toml.reader import read_toml
from shoal.config.yarn.reader import read_yarn


def load_config(path: Path | None) -> Config:
    """Read TOML or YARN's XML. Without a file there is one queue, `default`.

    Every fault is a ConfigError of one line, which names the file, the key and the fix.
    """
    if path is None:
        return Config()
    with at(path):
        data = read_bytes(path)
        starts_with_tag = data.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"<")
        if starts_with_tag or path.suffix.lower() == ".xml":
            return read_yarn(parse_properties(data))
        return read_toml(parse_toml(data), path.parent)
