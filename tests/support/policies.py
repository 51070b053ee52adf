"""Random scheduling policies, and their queues' maximums computed without the scheduler."""

from shoal.scheduler.policy import Policy, Preemption, Queue, Share

LABEL = "x"
USERS = ("ana", "bo", "cy")


def random_shape(rng, depth=2):
    """Return a random tree of queue names. Policies of one tree can replace each other."""
    names = "abc"[: rng.randint(2, 3)]
    return {n: random_shape(rng, 1) if depth > 1 and rng.random() < 0.3 else {} for n in names}


def random_policy(rng, shape, grace):
    preemption = Preemption(
        enabled=rng.random() < 0.9,
        interval=rng.choice([0.1, 1.0]),
        grace=grace,
        total_per_round=rng.choice([1.0, 1.0, 1.0, 0.5]),
        natural_termination_factor=rng.choice([1.0, 1.0, 1.0, 0.5]),
        dead_zone=rng.choice([0.0, 0.1]),
        select_for_reservations=rng.random() < 0.3,
        balance=rng.random() < 0.3,
        balance_grace=grace,
        min_run_time=rng.choice([0.0, 0.0, 1.0]),
    )
    return Policy(
        root=Queue(path="", children=_random_children(rng, "", shape, None)),
        non_exclusive_labels=frozenset([LABEL] if rng.random() < 0.5 else []),
        preemption=preemption,
    )


def _random_children(rng, prefix, shape, labels):
    shares = {label: _random_shares(rng, len(shape)) for label in ("", LABEL)}
    children = []
    for index, (name, below) in enumerate(shape.items()):
        own_labels = frozenset() if rng.random() < 0.15 else labels
        queue = Queue(
            path=prefix + name,
            children=_random_children(rng, f"{prefix}{name}.", below, own_labels) if below else (),
            shares={label: shares[label][index] for label in shares},
            labels=own_labels,
            ordering=rng.choice(["fifo", "fifo", "fair"]),
            children_by_priority=rng.random() < 0.2,
            priority=rng.randint(0, 1),
            min_user_percent=rng.choice([100, 100, 25]),
            user_limit_factor=rng.choice([None, None, None, 2.0]),
            max_running_jobs=rng.choice([None, None, None, 2]),
            max_grace=30.0 if index % 2 else None,
            protected=rng.random() < 0.1,
        )
        children.append(queue)
    return tuple(children)


def _random_shares(rng, count):
    weights = [rng.randint(0 if index else 1, 4) for index in range(count)]
    by_weight = rng.random() < 0.5
    return [
        Share(
            weight=weight if by_weight else None,
            percent=None if by_weight else 100 * weight / sum(weights),
            max_percent=rng.choice([100, 100, 100, 75, 50]),
        )
        for weight in weights
    ]


def maximums(queue, label, above=1.0):
    """Yield each queue path below `queue` that may use the label, with its maximum fraction."""
    for child in queue.children:
        if not label or child.labels is None or label in child.labels:
            fraction = above * child.shares[label].max_percent / 100
            yield child.path, fraction
            yield from maximums(child, label, fraction)
