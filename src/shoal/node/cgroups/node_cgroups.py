"""The cgroups of one node's workers, from the agent's start to its end."""

import asyncio
import errno
import hashlib
import logging
import os
import re
import select
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

from msgspec.structs import replace

from shoal.errors import Unavailable
from shoal.node.cgroups import devices, subtree, worker_cgroup
from shoal.node.cgroups.cgroup import Cgroup
from shoal.node.cgroups.worker_cgroup import HIGHEST_PROCESS_LIMIT, WorkerCgroup
from shoal.node.gpus import MachineGpus
from shoal.protocol.environment import CGROUP, MAX_PROCESSES
from shoal.protocol.messages import Launch
from shoal.records.limits import NodeLimits

logger = logging.getLogger(__name__)

FILES_PER_WORKER = 2  # which the agent keeps open to watch its memory
_RESOURCES = {"memory": "memory", "cpu": "cpus", "pids": "processes"}  # by controller
_REMOVE_TIMEOUT = 30.0
# A supervisor exits by itself soon after its last report.
_SUPERVISOR_EXIT = 0.05
_NVML_TIMEOUT = 120.0
# For the supervisor, which counts.
_LOWEST_PROCESS_LIMIT = 16


def open_cgroups(node_directory: Path) -> tuple["NodeCgroups | None", NodeLimits]:
    """Return a node's cgroups, if this process may have any, and the limits that are in force.

    It moves this process, so call it before starting others.
    """
    try:
        cgroups = NodeCgroups(node_directory)
    except subtree.NotAsked:
        return None, NodeLimits()
    except Unavailable as error:
        reason = str(error)
    except OSError as error:
        reason = f"shoal cannot use its cgroup ({error}). It must own it, and be started inside it"
    else:
        return cgroups, cgroups.limits
    logger.warning("workers are only watched: %s", reason)
    return None, NodeLimits(reason=reason)


class NodeCgroups:
    """Makes and removes a cgroup for each worker. Raises Unavailable if there is no subtree."""

    def __init__(self, node_directory: Path) -> None:
        # Nodes of several clusters may have one name, and share a subtree.
        digest = hashlib.sha256(os.fsencode(node_directory.resolve())).hexdigest()[:8]
        name = f"shoal-{re.sub(r'[^A-Za-z0-9_-]', '_', node_directory.name)[:64]}-{digest}"
        self._max_processes, ignored = _max_processes()
        tree = subtree.find(os.environ.get(CGROUP, "").strip(), f"{name}-{os.getpid()}.scope")
        self._controllers = subtree.enter(tree)
        self._node = tree.child(name)
        self._node.enable(self._controllers)
        scopes = tree.path.parent.glob(f"{name}-*.scope")
        self._leftovers = self._node.children()
        self._leftovers += [Cgroup(path / name) for path in scopes if path != tree.path]
        for leftover in self._leftovers:
            leftover.kill()
        enforced = [_RESOURCES[controller] for controller in self._controllers]
        gaps = [
            f"{resource} are not limited, since the {controller} controller is not delegated"
            for controller, resource in _RESOURCES.items()
            if controller not in self._controllers
        ]
        if problem := self._device_problem():
            gaps.append(f"GPUs are not kept apart, since {problem}")
        else:
            enforced.append("gpus")
        self.limits = NodeLimits("cgroups", tuple(enforced), "; ".join(gaps + ignored))

    async def remove_leftovers(self) -> None:
        """Remove the cgroups of earlier agents, whose workers are lost."""
        await asyncio.gather(*(each.remove(_REMOVE_TIMEOUT) for each in self._leftovers))

    def close(self) -> None:
        self._node.try_remove()

    @asynccontextmanager
    async def confine(self, launch: Launch) -> AsyncIterator[tuple[Launch, WorkerCgroup]]:
        """Make a worker's cgroup, and yield it with the launch for a supervisor inside it.

        At the end every process in it is killed. Raises Unavailable if a GPU cannot be identified.
        """
        minors = None
        if "gpus" in self.limits.enforced:
            launch, minors = await with_devices(launch)
        worker = launch.worker
        cgroup = self._node.child(f"{worker.job}.{worker.slot}.{worker.attempt}")
        try:
            confined = WorkerCgroup(cgroup, launch.memory_limit)
            confined.limit(worker_cgroup.settings(launch, self._max_processes), self._controllers)
            if minors is not None:
                devices.allow_only(cgroup.path, minors)
            with _watching_memory(confined):
                yield replace(launch, memory_limit=0), confined  # the supervisor need not measure
        finally:
            if not await cgroup.remove(_REMOVE_TIMEOUT, kill_after=_SUPERVISOR_EXIT):
                logger.error("a process in %s could not be killed", cgroup.path)

    def _device_problem(self) -> str:
        """Return why no program for devices can be attached, or "" if one can."""
        trial = self._node.child(f"trial.{os.getpid()}")
        try:
            devices.allow_only(trial.path, [])
        except OSError as error:
            if error.errno == errno.EPERM and os.geteuid():
                return "the agent is not root"
            return f"the kernel refused a BPF program ({error.strerror})"
        finally:
            trial.try_remove()
        return ""


def _max_processes() -> tuple[int | None, list[str]]:
    """Return the admin's limit on each worker's processes, and a remark if it is unusable."""
    if not (text := os.environ.get(MAX_PROCESSES, "").strip()):
        return None, []
    low, high = _LOWEST_PROCESS_LIMIT, HIGHEST_PROCESS_LIMIT
    if text.isdecimal() and len(text) < 10 and low <= int(text) <= high:
        return int(text), []
    return None, [f"{MAX_PROCESSES}={text} is ignored: give a number from {low} to {high}"]


async def with_devices(launch: Launch) -> tuple[Launch, list[int] | None]:
    """Return a launch that names its GPUs, and their minor numbers, or None to allow all."""

    def look_up() -> tuple[Launch, list[int] | None]:
        # Inside the cgroup NVML sees fewer GPUs, so Ray's numbers would mean others there.
        given = launch.gpus if launch.gpus_are_named else MachineGpus().granted(launch.gpus)
        names = tuple(map(str, given))
        is_mig = any(name.startswith("MIG-") for name in names)  # instances share a device
        named = replace(launch, gpus=names, gpus_are_named=True)
        return named, None if is_mig else devices.minors_of(names)

    if not launch.gpus:
        return launch, []
    try:
        return await asyncio.wait_for(asyncio.to_thread(look_up), _NVML_TIMEOUT)
    except TimeoutError:
        raise Unavailable("the GPUs' driver does not answer. Check nvidia-smi") from None


@contextmanager
def _watching_memory(worker: WorkerCgroup) -> Iterator[None]:
    """Act as soon as the kernel reports an event of the worker's memory."""
    loop, path = asyncio.get_running_loop(), worker.cgroup.path / "memory.events"
    # The file is always readable, and shows a change as EPOLLPRI, for which asyncio cannot wait.
    with path.open("rb", buffering=0) as events, closing(select.epoll()) as changes:

        def on_change() -> None:
            try:
                os.pread(events.fileno(), 4096, 0)
            except OSError:  # someone has removed the cgroup
                loop.remove_reader(changes)
            worker.kill_if_out_of_memory()

        changes.register(events, select.EPOLLPRI)
        loop.add_reader(changes, on_change)
        try:
            yield
        finally:
            loop.remove_reader(changes)
