"""What simulated workers do: get on with their work at a steady pace, and lose some of it."""

import math
from dataclasses import dataclass, field

from shoal.records.jobs import WorkerId


@dataclass(eq=False, slots=True)
class SimulatedWork:
    """What a gang or an elastic job has to do, or one independent worker.

    It is measured in seconds on all `size` workers.
    """

    job: str
    total: float
    size: int
    workers: dict[int, WorkerId] = field(default_factory=dict)  # by slot
    done: float = 0.0
    since: float = 0.0  # when `done` was true, or when its present pause ends
    has_begun: bool = False
    ends_at: float = math.inf

    def catch_up(self, now: float) -> None:
        if now > self.since:
            self.done += (now - self.since) * (len(self.workers) / self.size)
            self.since = now

    def go_on(self, now: float, restart_cost: float) -> None:
        """Its workers have changed."""
        self.since = now + restart_cost if self.has_begun else now
        self.has_begun = True
        left, pace = max(0.0, self.total - self.done), len(self.workers) / self.size
        self.ends_at = self.since + left / pace if pace else math.inf

    def lose(self, checkpoint_every: float | None) -> float:
        lost = self.done % checkpoint_every if checkpoint_every else self.done
        self.done -= lost
        return lost
