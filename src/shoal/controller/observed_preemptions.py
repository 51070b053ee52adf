"""The log of the workers that preemption would stop, if it were not set to `observe_only`."""

import logging
from collections import Counter

from shoal.controller.storage.committer import Committer
from shoal.lifecycle import Effects
from shoal.util.units import counted

logger = logging.getLogger(__name__)


class ObservedPreemptionLog:
    """Logs each would-be preemption when it is first chosen, and again only if it changes."""

    def __init__(self, committer: Committer) -> None:
        self._scheduler = committer.cluster.scheduler
        self._logged: Counter[tuple[str, str]] = Counter()  # workers, by victim and waiting job
        committer.listeners.append(self._log_changes)

    def _log_changes(self, _: Effects) -> None:
        victims = self._scheduler.observed
        if not (victims or self._logged):
            return
        reasons = {(victim.allocation.job, victim.for_job): victim.reason for victim in victims}
        counts = Counter((victim.allocation.job, victim.for_job) for victim in victims)
        for (job, for_job), count in counts.items():
            if count != self._logged[job, for_job]:
                logger.info(
                    "observe_only: preemption would stop %s of job %s for job %s: %s",
                    counted(count, "worker"),
                    job,
                    for_job,
                    reasons[job, for_job],
                )
        self._logged = counts
