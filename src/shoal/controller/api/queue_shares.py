"""Each queue's guarantee, maximum and usage, in the form that clients receive."""

from shoal.errors import NotFound
from shoal.protocol.api import QueueShare
from shoal.scheduler import Scheduler


def queue_shares(scheduler: Scheduler, label: str) -> list[QueueShare]:
    """Return every queue's share of the nodes that have this label."""
    if label and label not in scheduler.labels():
        raise NotFound(f"there is no label {label!r}. `shoal nodes` shows those that exist.")
    return [QueueShare.of(queue) for queue in scheduler.queues(label)]
