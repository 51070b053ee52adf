"""A shared cluster: a controller, the config that it follows, and who may use it."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from shoal.config import Config, load_config
from shoal.controller.api.access import Tokens
from shoal.controller.api.metrics import Metrics
from shoal.controller.api.retention import Retention
from shoal.controller.core import Controller
from shoal.controller.storage import usage
from shoal.errors import ConfigError
from shoal.protocol.api import Usage
from shoal.protocol.home import Home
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
        self.committer = controller.committer
        self.jobs = controller.jobs
        self.node_tracker = controller.node_tracker
        self.scheduler = controller.committer.cluster.scheduler
        self.tokens = Tokens(home, controller.committer.store)
        self.metrics = Metrics(self.committer, self.node_tracker)
        self.retention = Retention(self.committer.store, controller.agents, self.jobs.bundles)
        self._config_file = config_file
        self._set_nodes = set_nodes
        self._follow(config)

    def usage(self, since: float, until: float) -> list[Usage]:
        hours = usage.hours_between(since, until)
        under_way = usage.by_hour(self.committer.cluster.meters.unbilled(time.time()))
        return usage.add_up([*self.committer.store.usage(hours), *under_way], hours)

    def reload(self) -> Config:
        """Apply the config file as it is now, all of it or none."""
        if self._config_file is None:
            raise ConfigError(
                "the controller was started without --config, so there is nothing to reload. "
                "Restart it with one; running jobs go on meanwhile."
            )
        cluster = self.committer.cluster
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
        self._follow(config)
        self.committer.changed()
        logger.info("reloaded %s", self._config_file)
        return config

    def _follow(self, config: Config) -> None:
        self._config = config
        self.retention.keep_for(config.keep_jobs)
        self.tokens.groups, self.tokens.admins = config.groups, config.admins
