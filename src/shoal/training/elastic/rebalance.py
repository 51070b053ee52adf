"""Straggler mitigation: moves partitions away from a worker that is steadily slower.

The result of training does not depend on which worker owns which partition.
"""

import heapq
from collections import Counter
from collections.abc import Sequence

REVIEW_INTERVAL = 0.5
_STEADY_REVIEWS = 3
# A move costs a load, so it must cut the iteration's time to this share, and by this many seconds.
_WORTHWHILE_SHARE = 0.75
_WORTHWHILE_SECONDS = 0.002


class Balancer:
    """Decides when to move partitions between ranks. No rank is given more than `most`."""

    def __init__(self, ranks: int, most: int) -> None:
        self._most = most
        self._paces: list[float | None] = [None] * ranks
        self._streaks = [0] * ranks
        self._patience = _STEADY_REVIEWS
        self._before_move: float | None = None

    def review(self, owners: Sequence[int], paces: Sequence[float | None]) -> list[int] | None:
        """Return new partition owners if a rank was too slow in several reviews in a row.

        `paces` has each rank's seconds for one partition, or None if it had none to measure.
        """
        self._paces = [new or old for new, old in zip(paces, self._paces, strict=True)]
        fastest = min((pace for pace in self._paces if pace), default=0.0)
        known = [pace or fastest for pace in self._paces]
        counts = Counter(owners)
        loads = [counts[rank] * pace for rank, pace in enumerate(known)]
        if self._before_move is not None and max(loads) > 0.9 * self._before_move:
            self._patience *= 4  # the partitions were slow, and not the rank
        self._before_move = None

        shares = self._shares(counts, known)
        best = max(share * pace for share, pace in zip(shares, known, strict=True))
        too_long = max(best / _WORTHWHILE_SHARE, best + _WORTHWHILE_SECONDS)
        streaks = zip(self._streaks, loads, strict=True)
        self._streaks = [streak + 1 if load > too_long else 0 for streak, load in streaks]
        if max(self._streaks) < self._patience:
            return None
        self._streaks, self._before_move = [0] * len(loads), max(loads)
        return _moved(owners, shares)

    def _shares(self, counts: Counter[int], paces: list[float]) -> list[int]:
        """Return how many partitions each rank should have.

        One partition at a time moves from the rank that ends last, for as long as that helps.
        """
        shares = [counts[rank] for rank in range(len(paces))]
        sources = [(-share * paces[rank], rank) for rank, share in enumerate(shares)]
        targets = [((n + 1) * paces[rank], rank) for rank, n in enumerate(shares) if n < self._most]
        heapq.heapify(sources)
        heapq.heapify(targets)
        while targets and targets[0][0] < -sources[0][0]:
            source, target = sources[0][1], heapq.heappop(targets)[1]
            shares[source] -= 1
            shares[target] += 1
            heapq.heapreplace(sources, (-shares[source] * paces[source], source))
            if shares[target] < self._most:
                heapq.heappush(targets, ((shares[target] + 1) * paces[target], target))
        return shares


def _moved(owners: Sequence[int], shares: list[int]) -> list[int]:
    """Return new partition owners, such that each rank has its count in `shares`.

    Each rank keeps its first partitions and takes consecutive ones, so that few subtrees of the
    reduction tree are split between ranks.
    """
    vacancies = list(shares)
    spare = []
    for partition, owner in enumerate(owners):
        vacancies[owner] -= 1
        if vacancies[owner] < 0:
            spare.append(partition)
    targets = (rank for rank, count in enumerate(vacancies) for _ in range(count))
    moves = dict(zip(spare, targets, strict=True))
    return [moves.get(partition, owner) for partition, owner in enumerate(owners)]
