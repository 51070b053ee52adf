"""The progress of simulated workers, which work at a steady rate and may lose work."""

import math
from dataclasses import dataclass, field

from shoal.records.jobs import WorkerId


@dataclass(eq=False, slots=True)
class SimulatedWork:
    """The work of one gang, one elastic job, or one worker of an independent job.

    `total` and `done` are in seconds of running on all `size` workers.
    """

    job: str
    total: float
    size: int
    workers: dict[int, WorkerId] = field(default_factory=dict)  # by slot
    done: float = 0.0
    since: float = 0.0  # when `done` was last updated, or when the current restart ends
    has_begun: bool = False
    ends_at: float = math.inf

    def advance_to(self, now: float) -> None:
        """Add the work that the current workers have done up to `now`."""
        if now > self.since:
            self.done += (now - self.since) * (len(self.workers) / self.size)
            self.since = now

    def reschedule(self, now: float, restart_cost: float) -> None:
        """Recompute the end time after the workers have changed.

        Every change but the first start pauses the work for `restart_cost` seconds.
        """
        self.since = now + restart_cost if self.has_begun else now
        self.has_begun = True
        left, pace = max(0.0, self.total - self.done), len(self.workers) / self.size
        self.ends_at = self.since + left / pace if pace else math.inf

    def roll_back(self, checkpoint_every: float | None) -> float:
        """Discard the work since the last checkpoint, or all of it. Return the seconds lost."""
        lost = self.done % checkpoint_every if checkpoint_every else self.done
        self.done -= lost
        return lost
