"""Reading a cluster's settings from TOML or from YARN's XML."""

from shoal.config.loading import load_config
from shoal.config.model import Config

__all__ = ["Config", "load_config"]
