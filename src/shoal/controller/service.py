"""A shared cluster: a controller, the config that it follows, and who may use it."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from shoal.config import Config, load_config
from shoal.controller.access import Tokens
from shoal.controller.core import Controller
from shoal.errors import ConfigError
from shoal.home import Home
from shoal.records.nodes import NodeSpec

logger = logging.getLogger(__name__)


class Service:
    """`set_nodes` is given the config's nodes at each reload."""

    def __init__(
        self,
        home: Home,
        controller: Controller,
        config_file: Path | None,
        config: Config,
        set_nodes: Callable[[Sequence[NodeSpec]], None],
    ) -> None:
        self.ledger = controller.ledger
        self.jobs = controller.jobs
        self.roster = controller.roster
        self.scheduler = controller.ledger.cluster.scheduler
        self.tokens = Tokens(home, controller.ledger.store)
        self._config_file = config_file
        self._config = config
        self._set_nodes = set_nodes
        self._admit_people(config)

    def reload(self) -> Config:
        """Apply the config file as it is now, all of it or none."""
        if self._config_file is None:
            raise ConfigError(
                "the controller was started without --config, so there is nothing to reload. "
                "Restart it with one; running jobs go on meanwhile."
            )
        cluster = self.ledger.cluster
        try:
            config = load_config(self._config_file)
            cluster.configure(config.policy)
        except ConfigError as error:
            raise ConfigError(f"{error} The old config stays in force.") from None
        try:
            self._set_nodes(config.nodes)
        except Exception:
            cluster.configure(self._config.policy)
            raise
        self._config = config
        self._admit_people(config)
        self.ledger.changed()
        logger.info("reloaded %s", self._config_file)
        return config

    def _admit_people(self, config: Config) -> None:
        self.tokens.groups, self.tokens.admins = config.groups, config.admins
