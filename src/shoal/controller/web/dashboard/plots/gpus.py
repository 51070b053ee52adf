"""The tiles that show each GPU, with its holder and how busy it is."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from shoal.controller.api.access import Caller
from shoal.controller.service import Service
from shoal.protocol.api import GpuUsage, NodeStatus

# "held" is one that NVML does not measure, and "other" one that is busy though no job holds it.
State = Literal["free", "idle", "busy", "held", "other", "unavailable"]
_IDLE_BELOW = 0.02
_MAX_TILES = 1024


class Tile(NamedTuple):
    gpu: GpuUsage
    state: State
    job_name: str = ""
    user: str = ""


class GpuTiles(NamedTuple):
    """The tiles of the first nodes by their names, and the number of all GPUs in each state."""

    by_node: dict[str, list[Tile]]
    counts: Counter[State]


def gpu_tiles(service: Service, caller: Caller, nodes: Sequence[NodeStatus]) -> GpuTiles:
    def tile(node: NodeStatus, gpu: GpuUsage) -> Tile:
        if gpu.job is None:
            return Tile(gpu, _state(node, gpu))
        visible = service.jobs.visible(caller, gpu.job)
        return Tile(gpu, _state(node, gpu), visible.name(), visible.job.request.user)

    by_node, room = {}, _MAX_TILES
    for node in nodes:
        if node.gpus and room > 0:
            by_node[node.name] = [tile(node, gpu) for gpu in node.gpus]
            room -= len(node.gpus)
    return GpuTiles(by_node, Counter(_state(node, gpu) for node in nodes for gpu in node.gpus))


def _state(node: NodeStatus, gpu: GpuUsage) -> State:
    is_busy = gpu.busy is not None and gpu.busy >= _IDLE_BELOW
    if gpu.job is not None:
        return "held" if gpu.busy is None else "busy" if is_busy else "idle"
    if node.state != "up" or node.draining:
        return "unavailable"
    return "other" if is_busy else "free"
