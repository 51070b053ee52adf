"""Loading a config file, in either format, into a validated `Config`."""

import codecs
from pathlib import Path

from shoal.config.error_messages import error_context
from shoal.config.files import parse_properties, parse_toml, read_bytes
from shoal.config.model import Config
from shoal.config.toml.reader import read_toml
from shoal.config.yarn.reader import read_yarn


def load_config(path: Path | None) -> Config:
    """Load a cluster's config from TOML or YARN's XML.

    Without a file there is one queue, `default`. Every fault raises a one-line ConfigError that
    names the file, the key and the fix.
    """
    if path is None:
        return Config()
    with error_context(path):
        data = read_bytes(path)
        starts_with_tag = data.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"<")
        if starts_with_tag or path.suffix.lower() == ".xml":
            return read_yarn(parse_properties(data))
        return read_toml(parse_toml(data), path.parent)
