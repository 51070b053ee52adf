"""Validation of queue capacities: siblings' sums, kinds of capacity, and maximums."""

from functools import reduce

from msgspec.structs import replace

from shoal.config.draft import (
    MAX_LABELS,
    Dialect,
    QueueDraft,
    capacity_kind,
    check_count,
    exceeds,
    with_defaults,
)
from shoal.config.error_messages import error_context, listed
from shoal.errors import ConfigError
from shoal.resources import Resources
from shoal.scheduler.policy import Share

_TOLERANCE = 0.05 + 1e-9  # as in YARN, so that three times 33.33 counts as 100


def validate_shares(root: QueueDraft, dialect: Dialect) -> None:
    """Check that the tree's capacities add up, and fill in those that are missing.

    A queue with no capacity gets a zero of its siblings' kind: a percent, a weight or an amount.
    """
    labels = sorted({label for draft in root.walk() for label in draft.shares} - {""})
    check_count(len(labels), MAX_LABELS, "labels")
    root.shares = {label: Share(percent=100.0) for label in ["", *labels]}
    for parent in root.walk():
        named = dict.fromkeys(label for child in parent.children for label in child.shares)
        for label in dict.fromkeys(["", *parent.shares, *named]) if parent.children else ():
            _validate_siblings(parent, label, dialect)
    for label in root.shares:
        _check_maximums(root, label, dialect, None, 1.0, 1.0)
    root.shares = {}


def _validate_siblings(parent: QueueDraft, label: str, dialect: Dialect) -> None:
    """Check and complete the capacities of `parent`'s children for one node label."""
    examples = {kind: c for c in parent.children if (kind := capacity_kind(c.share(label)))}
    kind = next(iter(examples), None)
    blamed = examples[kind] if kind else parent.children[0]
    with error_context(dialect.key(blamed.path, "capacity", label)):
        if len(examples) > 1:
            mix = " and ".join(f"{child.path} has {its}" for its, child in examples.items())
            raise ConfigError(f"{mix}. Give all the children of {parent.name} the same kind.")
        above = capacity_kind(parent.share(label))
        if parent.path and kind and above and (kind == "an amount") != (above == "an amount"):
            raise ConfigError(
                f"this is {kind}, but {parent.name} has {above}. Give amounts to both or neither."
            )
        if kind == "an amount":
            _check_amounts(parent, label)
        elif kind != "a weight" and (not label or label in parent.shares):
            _check_percents(parent, label, dialect)
    for child in parent.children:
        if (not label or label in child.shares) and not capacity_kind(child.share(label)):
            child.shares[label] = replace(
                child.share(label),
                percent=0.0 if kind in (None, "a percent") else None,
                weight=0.0 if kind == "a weight" else None,
                amount=Resources() if kind == "an amount" else None,
            )


def _check_percents(parent: QueueDraft, label: str, dialect: Dialect) -> None:
    percents = {child.path: child.share(label).percent or 0.0 for child in parent.children}
    total, above = sum(percents.values()), parent.share(label)
    subject = f"the capacities under {parent.name}" + (f" for label {label}" if label else "")
    if abs(total - 100) <= _TOLERANCE:
        if dialect.is_yarn and not capacity_kind(above) and not parent.allows_zero_sum:
            raise ConfigError(
                f"{subject} add up to 100, but it has 0 itself. Give it a capacity, or set "
                f"{dialect.key(parent.path, 'allow_zero_sum')} to true."
            )
    elif total > _TOLERANCE:
        parts = listed(f"{path} {percent:g}" for path, percent in percents.items())
        raise ConfigError(f"{subject} add up to {total:g} ({parts}). Make them add up to 100.")
    elif above.percent and not parent.allows_zero_sum and (dialect.is_yarn or not label):
        stale = dialect.key(parent.path, "*", label)
        other = f", or remove the keys {stale} if the label is not used" if label else ""
        raise ConfigError(f"{subject} add up to 0. Make them add up to 100{other}.")


def _check_amounts(parent: QueueDraft, label: str) -> None:
    amounts = (child.share(label).amount or Resources() for child in parent.children)
    total, own = reduce(Resources.plus, amounts), parent.share(label).amount
    if parent.path and any(total) and (not any(own or ()) or exceeds(total, own)):
        raise ConfigError(
            f"the children of {parent.name} add up to {total}, but it has {own or 'nothing'}. "
            "Lower their capacities or raise its own."
        )


def _check_maximums(
    parent: QueueDraft,
    label: str,
    dialect: Dialect,
    ceiling: Resources | None,
    guaranteed: float,
    maximum: float,
) -> None:
    """Check each maximum capacity below `parent` against its capacity and its parent's.

    `ceiling` is the parent's maximum as an amount of resources. `guaranteed` and `maximum` are its
    fractions of the label's nodes, counting only capacities that are given in percent.
    """
    for child in parent.children:
        if (share := child.shares.get(label)) is None:
            continue
        own_ceiling = with_defaults(share.max_amount, ceiling)
        least = guaranteed * (share.percent or 0) / 100
        most = maximum * share.max_percent / 100
        with error_context(dialect.key(child.path, "max_capacity", label)):
            if exceeds(share.max_amount, ceiling):
                raise ConfigError(
                    f"{share.max_amount} is above the maximum of {parent.name}, {ceiling}. "
                    "Lower it."
                )
            if exceeds(share.amount, own_ceiling):
                raise ConfigError(
                    f"{own_ceiling} is below the queue's capacity, {share.amount}. Raise it."
                )
            if least > most + 1e-9 and not dialect.is_yarn:  # YARN accepts this
                raise ConfigError(
                    f"this allows {most * 100:g}% of the nodes, but the queue is guaranteed "
                    f"{least * 100:g}%. Raise it, or lower the capacity."
                )
        _check_maximums(child, label, dialect, own_ceiling, least, most)
