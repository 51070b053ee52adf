"""Reading the [slurm] table, whose partitions are names for a queue, a node label or both."""

import re

from shoal.config import values
from shoal.config.draft import MAX_QUEUES, check_count
from shoal.config.error_messages import error_context, shown, suggestion
from shoal.config.toml.table import entries, read_table, unchanged
from shoal.errors import ConfigError
from shoal.records.destinations import Destination
from shoal.scheduler.policy import Policy
from shoal.scheduler.queue_mapping import find_queues


def read_destinations(table: object, policy: Policy) -> dict[str, Destination]:
    partitions = read_table("slurm", table, {"partitions": unchanged}).get("partitions", {})
    found: dict[str, Destination] = {}
    for place, name, body in entries("slurm.partitions", partitions):
        with error_context(place):
            check_count(len(found) + 1, MAX_QUEUES, "partitions")
            if not re.fullmatch(r"[\w.@+-]{1,100}", name):
                raise ConfigError("name a partition with 1 to 100 letters, digits, ., - and _.")
            if not isinstance(body, dict):
                raise ConfigError(
                    f'this is {shown(body)}. Write it as {{ queue = "research", label = "a100" }}.'
                )
        readers = {"queue": lambda value: _leaf(value, policy), "label": values.label}
        found[name] = Destination(**read_table(place, body, readers))
    return found


def _leaf(value: object, policy: Policy) -> str:
    found = find_queues(policy, name := values.text(value))
    if len(found) == 1 and found[0].is_leaf:
        return found[0].path
    leaves = [queue.path for queue in policy.root.walk() if queue.path and queue.is_leaf]
    raise ConfigError(f"{shown(name)} does not name one leaf queue. {suggestion(name, leaves)}")
