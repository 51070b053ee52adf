"""The placement group that holds one worker's room. Every call here blocks.

A group is detached, so that it outlasts the controller as its worker does, and is named
CLUSTER/NODE/KEY, so that the next controller finds it.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

import ray
from ray.util.placement_group import PlacementGroup

from shoal.resources import Resources

# A group has no place in Ray's line, so one that is not granted at once may never be.
_PATIENCE = 3


class WorkerPlacementGroup(NamedTuple):
    group: PlacementGroup
    size: Resources


def resources_of(amounts: Mapping[str, float]) -> Resources:
    cpus, memory, gpus = (amounts.get(name, 0) for name in ("CPU", "memory", "GPU"))
    return Resources.of(cpus, int(memory), int(gpus))


def bundle_of(resources: Resources) -> dict[str, float]:
    amounts = {"CPU": resources.cpus, "memory": resources.memory, "GPU": resources.gpus}
    return {name: amount for name, amount in amounts.items() if amount}


def create_group(name: str, node_id: str, size: Resources) -> WorkerPlacementGroup:
    group = ray.util.placement_group(
        [bundle_of(size)],
        name=name,
        lifetime="detached",
        bundle_label_selector=[{"ray.io/node-id": node_id}],
    )
    return WorkerPlacementGroup(group, size)


def is_granted(group: PlacementGroup) -> bool | None:
    """None if Ray has yet to try. It places one group at a time, so a silent node holds up all."""
    if group.wait(_PATIENCE):
        return True
    facts = ray.util.placement_group_table(group)
    is_untried = facts["stats"]["scheduling_state"] in ("QUEUED", "SCHEDULING_STARTED")
    if facts["state"] == "PREPARED" or (facts["state"] == "PENDING" and is_untried):
        return None
    return bool(facts["state"] == "CREATED")


def remove_groups(prefix: str, keep: Collection[str] = ()) -> dict[str, WorkerPlacementGroup]:
    """Returns those that were kept, by their keys."""
    kept = {}
    for facts in ray.util.placement_group_table().values():
        name = facts["name"]
        if name.startswith(prefix) and facts["state"] != "REMOVED":
            with suppress(ValueError):  # it has just been removed
                group = ray.util.get_placement_group(name)
                if (key := name.rpartition("/")[2]) in keep:
                    kept[key] = WorkerPlacementGroup(group, resources_of(facts["bundles"][0]))
                else:
                    ray.util.remove_placement_group(group)
    return kept
