"""Each queue's guarantee, maximum and usage, in the form that clients receive."""

from collections import defaultdict

from msgspec.structs import replace

from shoal.errors import NotFound
from shoal.protocol.api import QueueShare
from shoal.scheduler import Scheduler


def queue_shares(scheduler: Scheduler, label: str) -> list[QueueShare]:
    """Return every queue's share of the nodes that have this label."""
    if label and label not in scheduler.labels():
        raise NotFound(f"there is no label {label!r}. `shoal nodes` shows those that exist.")
    return [QueueShare.of(queue) for queue in scheduler.queues(label)]


def with_labelled_shares(scheduler: Scheduler, label: str) -> list[QueueShare]:
    """Return `queue_shares`. For the nodes without a label, each has its `labelled` shares too."""
    shares = queue_shares(scheduler, label)
    if label:
        return shares
    labelled = defaultdict(list)
    for other in filter(None, scheduler.labels()):
        for share in queue_shares(scheduler, other):
            if share.maximum or share.running_jobs or share.waiting_jobs:
                labelled[share.name].append(share)
    return [replace(share, labelled=tuple(labelled[share.name])) for share in shares]
