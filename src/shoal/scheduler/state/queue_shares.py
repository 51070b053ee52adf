"""From the percents, weights and amounts of a policy to parts of the nodes with one label."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shoal.resources import NOTHING, Resources
from shoal.scheduler.policy import Policy, Queue, Share

_UNITS = Resources.of(cpus=1, memory=1 << 30, gpus=1)

Fractions = Sequence[float]  # one for each resource


class ResolvedShare(NamedTuple):
    guaranteed: Fractions
    maximum: Fractions
    has_access: bool


def dominant(amount: Resources, total: Resources) -> float:
    """The largest fraction of `total` that `amount` takes in any one resource."""
    return max(
        amount[0] / total[0] if total[0] else 0.0,
        amount[1] / total[1] if total[1] else 0.0,
        amount[2] / total[2] if total[2] else 0.0,
    )


def largest(fractions: Fractions, total: Resources) -> float:
    present = [fraction for fraction, have in zip(fractions, total, strict=True) if have]
    return max(present or fractions)


def amount_of(fractions: Fractions, total: Resources) -> Resources:
    """Rounded down, except that 33% of 3 CPUs is the whole CPU that it was meant to be."""
    amounts = []
    for fraction, have, unit in zip(fractions, total, _UNITS, strict=True):
        exact = fraction * have
        whole = math.ceil(exact / unit) * unit
        is_meant = whole - exact <= min(0.005 * have, 0.05 * unit)
        amounts.append(min(have, whole if is_meant else math.floor(exact + 1e-3)))
    return Resources(*amounts)


def mentioned_labels(policy: Policy) -> set[str]:
    return {label for q in policy.root.walk() for label in (*q.shares, *(q.labels or ()))}


def divide(policy: Policy, label: str, total: Resources) -> dict[str, ResolvedShare]:
    """Each queue's part of `total`, by path."""
    if label not in mentioned_labels(policy):
        label = ""
    parts = {"": ResolvedShare((1.0,) * 3, (1.0,) * 3, True)}
    for parent in policy.root.walk():
        above = parts[parent.path]
        guarantees = _guarantees(parent.children, label, above.guaranteed, total)
        for queue, guaranteed in zip(parent.children, guarantees, strict=True):
            if label and queue.labels is not None and label not in queue.labels:
                parts[queue.path] = ResolvedShare((0.0,) * 3, (0.0,) * 3, False)
            else:
                maximum = _maximum(queue.shares.get(label, Share()), above.maximum, total)
                parts[queue.path] = ResolvedShare(guaranteed, maximum, above.has_access)
    return parts


def _guarantees(
    siblings: Sequence[Queue], label: str, parent: Fractions, total: Resources
) -> list[Fractions]:
    shares = [queue.shares.get(label, Share()) for queue in siblings]
    if any(share.amount is not None for share in shares):
        asked = [_fractions(share.amount or NOTHING, total, 0.0) for share in shares]
        sums = [sum(column) for column in zip(*asked, strict=True)]
        scales = [min(1.0, p / s) if s else 0.0 for p, s in zip(parent, sums, strict=True)]
        return [[a * scale for a, scale in zip(row, scales, strict=True)] for row in asked]
    weights = sum(share.weight or 0.0 for share in shares)
    portions = [(s.weight or 0.0) / weights if weights else (s.percent or 0) / 100 for s in shares]
    return [[portion * fraction for fraction in parent] for portion in portions]


def _maximum(share: Share, parent: Fractions, total: Resources) -> Fractions:
    if share.max_amount is None:
        return [fraction * share.max_percent / 100 for fraction in parent]
    own = _fractions(share.max_amount, total, 1.0 if any(share.max_amount) else 0.0)
    return [min(pair) for pair in zip(own, parent, strict=True)]


def _fractions(amount: Resources, total: Resources, default: float) -> Fractions:
    named = {i: amount[i] / total[i] for i in range(3) if amount[i] and total[i]}
    return [named.get(i, max(named.values(), default=default)) for i in range(3)]
