"""The conversion of a policy's percents, weights and amounts to fractions of a node partition."""

from collections.abc import Sequence
from typing import NamedTuple

from shoal.resources import KINDS, NOTHING, PerKind, Resources
from shoal.scheduler.policy import Policy, Queue, Share

_ALL = (1.0,) * len(KINDS)
_NONE = (0.0,) * len(KINDS)


class ResolvedShare(NamedTuple):
    """A queue's guarantee and maximum, as fractions of each resource of a node partition."""

    guaranteed: PerKind
    maximum: PerKind
    has_access: bool


def dominant_fraction(fractions: PerKind, total: Resources) -> float:
    """Return the largest of the fractions, among the kinds of resource that `total` has."""
    present = [fraction for fraction, have in zip(fractions, total, strict=True) if have]
    return max(present or fractions)


def mentioned_labels(policy: Policy) -> set[str]:
    return {label for q in policy.root.walk() for label in (*q.shares, *(q.labels or ()))}


def resolve_shares(policy: Policy, label: str, total: Resources) -> dict[str, ResolvedShare]:
    """Return each queue's share, by path, of the nodes with this label, which have `total`."""
    if label not in mentioned_labels(policy):
        label = ""
    parts = {"": ResolvedShare(_ALL, _ALL, True)}
    for parent in policy.root.walk():
        above = parts[parent.path]
        guarantees = _guarantees(parent.children, label, above.guaranteed, total)
        for queue, guaranteed in zip(parent.children, guarantees, strict=True):
            if label and queue.labels is not None and label not in queue.labels:
                parts[queue.path] = ResolvedShare(_NONE, _NONE, False)
            else:
                maximum = _maximum(queue.shares.get(label, Share()), above.maximum, total)
                parts[queue.path] = ResolvedShare(guaranteed, maximum, above.has_access)
    return parts


def _guarantees(
    siblings: Sequence[Queue], label: str, parent: PerKind, total: Resources
) -> list[PerKind]:
    """Return each sibling's guarantee. Amounts that exceed the parent's are scaled down."""
    shares = [queue.shares.get(label, Share()) for queue in siblings]
    if any(share.amount is not None for share in shares):
        asked = [_fractions(share.amount or NOTHING, total, 0.0) for share in shares]
        sums = [sum(column) for column in zip(*asked, strict=True)]
        scales = [min(1.0, p / s) if s else 0.0 for p, s in zip(parent, sums, strict=True)]
        return [[a * scale for a, scale in zip(row, scales, strict=True)] for row in asked]
    weights = sum(share.weight or 0.0 for share in shares)
    portions = [(s.weight or 0.0) / weights if weights else (s.percent or 0) / 100 for s in shares]
    return [[portion * fraction for fraction in parent] for portion in portions]


def _maximum(share: Share, parent: PerKind, total: Resources) -> PerKind:
    if share.max_amount is None:
        return [fraction * share.max_percent / 100 for fraction in parent]
    own = _fractions(share.max_amount, total, 1.0 if any(share.max_amount) else 0.0)
    return [min(pair) for pair in zip(own, parent, strict=True)]


def _fractions(amount: Resources, total: Resources, default: float) -> PerKind:
    """Return `amount` as fractions of `total`.

    A kind that is zero in either gets the largest of the other fractions, or else `default`.
    """
    named = {kind: amount[kind] / total[kind] for kind in KINDS if amount[kind] and total[kind]}
    return [named.get(kind, max(named.values(), default=default)) for kind in KINDS]
