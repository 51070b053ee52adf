"""The queues as clients are told of them."""

from shoal.errors import NotFound
from shoal.protocol.api import QueueShare
from shoal.scheduler import Scheduler


def queue_shares(scheduler: Scheduler, label: str) -> list[QueueShare]:
    if label and label not in scheduler.labels():
        raise NotFound(f"there is no label {label!r}. `shoal nodes` shows those that exist.")
    return [QueueShare.of(queue) for queue in scheduler.queues(label)]
