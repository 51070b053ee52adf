"""The values that a process has logged, and that the controller has not yet stored."""

from dataclasses import dataclass, field

from shoal.records.metrics import MAX_NAMES, MAX_POINTS, MAX_STEP, Logged, thinned

_POINTS_PER_REPORT = 10_000


@dataclass
class _Unsent:
    """One name's values and their times by step, and the step that was logged last."""

    latest: int = 0
    points: dict[int, tuple[float, float]] = field(default_factory=dict)

    def thin(self, limit: int) -> None:
        point = self.points[self.latest]
        self.points = thinned(self.points, limit) | {self.latest: point}


class Pending:
    """A buffer of bounded size, which thins what waits in it. It does no I/O."""

    def __init__(self) -> None:
        self._unsent: dict[tuple[str, bool], _Unsent] = {}
        # For each name: the step of a value that comes without one, and whether that is a count.
        self._next: dict[str, tuple[int, bool]] = {}

    def __bool__(self) -> bool:
        return bool(self._unsent)

    def add(self, name: str, value: float, step: int | None, now: float) -> bool:
        """Add a value, or return False if its name is one too many."""
        if name not in self._next and len(self._next) >= MAX_NAMES:
            return False
        step, is_counted = self._next.get(name, (0, True)) if step is None else (step, False)
        self._next[name] = min(step + 1, MAX_STEP), is_counted
        unsent = self._unsent.get((name, is_counted)) or _Unsent()
        unsent.points[step], unsent.latest = (value, now), step
        self._unsent[name, is_counted] = unsent
        if len(unsent.points) > 4 * MAX_POINTS:
            unsent.thin(MAX_POINTS)
        return True

    def take(self) -> "Batch":
        """Remove and return all that waits."""
        taken, self._unsent = self._unsent, {}
        return Batch(taken)


class Batch:
    """The values of one report, which is sent again until it is acknowledged."""

    def __init__(self, unsent: dict[tuple[str, bool], _Unsent]) -> None:
        self._unsent = unsent

    def logged(self, now: float) -> list[Logged]:
        """Return the values with their ages, thinned to the size of a report."""
        found, room = {}, _POINTS_PER_REPORT
        # Short series go first, and leave the rest of their share to the long ones.
        by_size = sorted(self._unsent.items(), key=lambda item: len(item[1].points))
        for done, (key, unsent) in enumerate(by_size):
            unsent.thin(min(MAX_POINTS, room // (len(by_size) - done) - 1))
            room -= len(unsent.points)
            steps = [*sorted(unsent.points.keys() - {unsent.latest}), unsent.latest]
            points = [(s, unsent.points[s][0], round(now - unsent.points[s][1], 3)) for s in steps]
            found[key] = Logged(key[0], points, is_counted=key[1])
        return [found[key] for key in self._unsent]
