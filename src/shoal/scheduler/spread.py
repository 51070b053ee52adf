"""The even spread of a gang's workers over an exact number of nodes, as `--nodes` asks for."""

from collections.abc import Iterable
from typing import NamedTuple

from shoal.util.units import counted


class Spread(NamedTuple):
    """`nodes` nodes with `each` workers, of which the first `larger` have one more, as in Slurm."""

    nodes: int
    each: int
    larger: int

    @classmethod
    def of(cls, workers: int, nodes: int) -> "Spread":
        return cls(nodes, *divmod(workers, nodes))

    @property
    def groups(self) -> list[tuple[int, int]]:
        """The (workers on a node, number of such nodes) pairs, in the order of the ranks."""
        groups = (self.each + 1, self.larger), (self.each, self.nodes - self.larger)
        return [group for group in groups if group[1]]

    @property
    def counts(self) -> list[int]:
        """The number of workers on each node, in the order of the ranks."""
        return [count for count, nodes in self.groups for _ in range(nodes)]

    def placeable(self, room: Iterable[tuple[int, int]]) -> int:
        """Return how many workers could be placed, counting only nodes that take their whole part.

        `room` has (workers that fit on a node, number of such nodes) pairs.
        """
        enough = more = 0
        for fits, nodes in room:
            enough += nodes * (fits >= self.each)
            more += nodes * (fits > self.each)
        return min(enough, self.nodes) * self.each + min(more, self.larger)

    def describe_room(self, room: Iterable[tuple[int, int]]) -> str:
        """Return what `room` lacks for this spread, as in "room for 4 on only 1 node"."""
        room = list(room)
        count, found = self.each, sum(nodes for fits, nodes in room if fits >= self.each)
        if found >= self.nodes:
            count, found = count + 1, sum(nodes for fits, nodes in room if fits > self.each)
        where = f"only {counted(found, 'node')}" if found else "no node"
        return f"room for {count} on {where}"

    def __str__(self) -> str:
        return " and ".join(
            f"{count} on {'each of ' * (nodes > 1)}{counted(nodes, 'node')}"
            for count, nodes in self.groups
        )
