"""When a round runs, and what is remembered between rounds."""

import math

from shoal.scheduler.books import Books
from shoal.scheduler.model import Victim
from shoal.scheduler.state import Worker


class Preemptor:
    def __init__(self, books: Books) -> None:
        self.observed: list[Victim] = []

    def set_leaving(self, worker: Worker, for_job: str | None, by: float) -> None:
        worker.leaves_by = by

    def forget(self, serial: int) -> None:
        pass

    def review_claims(self) -> None:
        pass

    def next_round_at(self) -> float:
        return math.inf

    def run(self, now: float) -> list[Victim]:
        return []
