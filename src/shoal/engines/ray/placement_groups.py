"""Blocking calls that create, check and remove Ray placement groups, one for each worker.

A group is detached, so that it outlasts the controller as its worker does, and is named
CLUSTER/NODE/KEY, so that the next controller finds it.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

import ray
from ray.util.placement_group import PlacementGroup

from shoal.resources import Resources

# Ray does not serve pending groups in order, so one that is not granted at once may never be.
_GRANT_TIMEOUT = 3


class WorkerPlacementGroup(NamedTuple):
    """The Ray placement group of one worker, and the resources that it reserves."""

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
    """Return whether Ray has granted a placement group, or None if it has yet to try.

    Ray places one group at a time, so an unresponsive node delays all of them.
    """
    if group.wait(_GRANT_TIMEOUT):
        return True
    info = ray.util.placement_group_table(group)
    is_untried = info["stats"]["scheduling_state"] in ("QUEUED", "SCHEDULING_STARTED")
    if info["state"] == "PREPARED" or (info["state"] == "PENDING" and is_untried):
        return None
    return bool(info["state"] == "CREATED")


def remove_groups(prefix: str, keep: Collection[str] = ()) -> dict[str, WorkerPlacementGroup]:
    """Remove the placement groups whose names start with `prefix`, except the keys in `keep`.

    Returns the groups that were kept, by key.
    """
    kept = {}
    for info in ray.util.placement_group_table().values():
        name = info["name"]
        if name.startswith(prefix) and info["state"] != "REMOVED":
            with suppress(ValueError):  # it has just been removed
                group = ray.util.get_placement_group(name)
                if (key := name.rpartition("/")[2]) in keep:
                    kept[key] = WorkerPlacementGroup(group, resources_of(info["bundles"][0]))
                else:
                    ray.util.remove_placement_group(group)
    return kept
