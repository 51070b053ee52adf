"""The object behind the HTTP routes: a controller with its config, tokens and metrics."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from shoal.config import Config, load_config
from shoal.controller.api.access import Caller, Tokens
from shoal.controller.api.control import JobControl
from shoal.controller.api.metrics import Metrics
from shoal.controller.api.nodes import node_statuses
from shoal.controller.api.notifier import Notifier
from shoal.controller.api.queue_history import QueueHistory
from shoal.controller.api.retention import Retention
from shoal.controller.api.site import site_info
from shoal.controller.api.unix_accounts import forget_accounts
from shoal.controller.core import Controller
from shoal.controller.observed_preemptions import ObservedPreemptionLog
from shoal.controller.storage import usage
from shoal.controller.unix_time import convert_charge
from shoal.errors import ConfigError
from shoal.protocol.api import JobStatus, Usage
from shoal.protocol.home import Home
from shoal.protocol.site import SiteInfo
from shoal.records.nodes import NodeSpec
from shoal.util import clock

logger = logging.getLogger(__name__)


class Service:
    """A controller plus what only a shared cluster needs: config, tokens, metrics and retention.

    `set_nodes` is called with the config's nodes at each reload.
    """

    def __init__(
        self,
        home: Home,
        controller: Controller,
        config_file: Path | None,
        config: Config,
        set_nodes: Callable[[Sequence[NodeSpec]], None],
        notifier: Notifier,
    ) -> None:
        self.committer = controller.committer
        self.jobs = controller.jobs
        self.execs = controller.execs
        self.steps = controller.steps
        self.node_tracker = controller.node_tracker
        self.scheduler = controller.committer.cluster.scheduler
        self.tokens = Tokens(home, self.committer.store, self.committer.cluster.jobs)
        self.control = JobControl(self.committer, self.jobs, self.tokens)
        self.metrics = Metrics(self.committer, self.node_tracker)
        self.retention = Retention(
            self.committer.store, controller.agents, self.jobs.bundles, self.jobs.checkpoints
        )
        self.queue_history = QueueHistory(self.committer, home.queue_history)
        self._observed_preemptions = ObservedPreemptionLog(self.committer)
        self.agents = controller.agents
        self._notifier = notifier
        self._config_file = config_file
        self._set_nodes = set_nodes
        self._apply_config(config)

    async def whole_status(self, job: str) -> JobStatus:
        """Return a job's status as an admin sees it."""
        return await self.jobs.status(Caller("shoal", is_admin=True), job)

    def site(self, caller: Caller) -> SiteInfo:
        nodes = node_statuses(self.node_tracker, self.committer)
        return site_info(self._config.policy, caller, nodes, self._config.destinations)

    def usage(self, since: float, until: float) -> list[Usage]:
        """Return CPU and GPU hours by user and queue for a period, including running jobs."""
        hours = usage.hours_between(since, until)
        unbilled = self.committer.shown.meters.unbilled(clock.now())
        unbilled_entries = usage.by_hour(map(convert_charge, unbilled))
        return usage.total_by_user_and_queue(
            [*self.committer.store.usage(hours), *unbilled_entries], hours
        )

    def reload(self) -> Config:
        """Read the config file again and apply it, either all of it or none."""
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
        self._apply_config(config)
        forget_accounts()
        self.committer.changed()
        logger.info("reloaded %s", self._config_file)
        return config

    def _apply_config(self, config: Config) -> None:
        self._config = config
        self._notifier.settings = config.notify
        self.retention.keep_for(config.keep_jobs)
        self.tokens.groups, self.tokens.admins = config.groups, config.admins
