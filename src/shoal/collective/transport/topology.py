"""Grouping ranks by host, and arranging them in trees. Every rank computes the same answers."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.collective.transport.listener import Endpoint


@dataclass(frozen=True)
class TreePosition:
    """A rank's neighbours in a tree. The root has no parent."""

    parent: int | None
    children: tuple[int, ...]


def group_by_host(peers: Sequence[Endpoint]) -> list[list[int]]:
    """Group the ranks that can share memory. A rank that cannot is a host of its own."""
    hosts: dict[str | int, list[int]] = {}
    for rank, peer in enumerate(peers):
        hosts.setdefault(peer.machine or rank, []).append(rank)
    return list(hosts.values())


def tree_position(ranks: Sequence[int], rank: int, fan_out: int) -> TreePosition:
    """Return the position of `rank` in a tree rooted at `ranks[0]`. Fan-out 1 makes a chain."""
    index = ranks.index(rank)
    first_child = index * fan_out + 1
    parent = ranks[(index - 1) // fan_out] if index else None
    return TreePosition(parent, tuple(ranks[first_child : first_child + fan_out]))


def tree_position_across_hosts(
    hosts: Sequence[Sequence[int]], rank: int, root: int, *, chain: bool
) -> TreePosition:
    """Return the position of `rank` in a tree over all ranks that enters each host at one rank.

    A shallow tree suits small data. With `chain` each host sends to one other, so that pipelined
    data moves at the full speed of the network.
    """
    led = [sorted(host, key=lambda member: member != root) for host in hosts]
    led.sort(key=lambda host: host[0] != root)
    local_ranks = next(host for host in led if rank in host)
    within = tree_position(local_ranks, rank, 2 if chain else 4)
    if within.parent is not None:
        return within
    between = tree_position([host[0] for host in led], rank, 1 if chain else 4)
    return TreePosition(between.parent, between.children + within.children)
