"""A job's demands on its nodes, beyond their label: which it may have, must have, or has alone."""

from collections.abc import Iterable

from msgspec import Struct, field

from shoal.records.nodes import NodeSpec
from shoal.resources import Resources


# Field names are spelt out so that renaming an attribute cannot change the job database.
class NodeChoice(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The nodes on which a job may run, by name, and whether each worker takes a `whole` one."""

    whole: bool = field(name="whole", default=False)  # every CPU and GPU, but not the memory
    only: frozenset[str] = field(name="only", default=frozenset())  # empty for any
    excluded: frozenset[str] = field(name="excluded", default=frozenset())
    # A spread gang runs on all of these, and on `others` more.
    required: frozenset[str] = field(name="required", default=frozenset())
    others: int = field(name="others", default=0)

    def allows(self, node: str) -> bool:
        return node not in self.excluded and (not self.only or node in self.only)

    def size_on(self, size: Resources, node: NodeSpec) -> Resources:
        """Return what a worker that asks for `size` holds on this node."""
        if not self.whole:
            return size
        has = node.resources
        return size._replace(
            millicpus=max(size.millicpus, has.millicpus), gpus=max(size.gpus, has.gpus)
        )

    def count_in(self, size: Resources, node: NodeSpec, free: Resources) -> int:
        """Return how many workers that ask for `size` may go in what is `free` on this node."""
        return self.size_on(size, node).count_in(free) if self.allows(node.name) else 0

    def room(
        self, size: Resources, nodes: Iterable[tuple[NodeSpec, Resources]]
    ) -> list[tuple[int, int]]:
        """Return the (workers that fit, 1) pairs of the nodes that count, given what each has free.

        No other node can stand in for a required one, so only the best of the others count.
        """
        fits = {node.name: self.count_in(size, node, free) for node, free in nodes}
        counts = [count for name, count in fits.items() if name not in self.required]
        if self.required:
            counts = sorted(counts, reverse=True)[: self.others]
            counts += [fits.get(name, 0) for name in self.required]
        return [(count, 1) for count in counts]

    def __str__(self) -> str:
        parts = ["each on a whole node"] if self.whole else []
        named = ("only on", self.only), ("including", self.required), ("not on", self.excluded)
        parts += [f"{how} {_first_few(names)}" for how, names in named if names]
        return ", ".join(parts)


def _first_few(names: frozenset[str], most: int = 5) -> str:
    rest = [f"{len(names) - most} more"] if len(names) > most else []
    return " and ".join([", ".join(sorted(names)[:most]), *rest])
