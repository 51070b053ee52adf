"""One queue, served by priority and then by age."""

from dataclasses import dataclass

from shoal.errors import JobRejected
from shoal.records.jobs import JobSpec, Mode
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources, counted
from shoal.scheduler.model import Allocation, Request


@dataclass
class _Node:
    spec: NodeSpec
    usable: bool
    free: Resources
    busy_gpus: set[int]


class Scheduler:
    def __init__(self) -> None:
        self._nodes: dict[str, _Node] = {}
        self._jobs: dict[str, Request] = {}
        self._asks: dict[str, tuple[int, int]] = {}
        self._serial = 0

    def set_node(self, spec: NodeSpec, usable: bool) -> None:
        """Add or change a node. Nothing new is placed on one that is not `usable`."""
        node = self._nodes.setdefault(spec.name, _Node(spec, usable, spec.resources, set()))
        node.free = node.free.plus(spec.resources).minus(node.spec.resources)
        node.spec, node.usable = spec, usable

    def is_usable(self, node: str) -> bool:
        return node in self._nodes and self._nodes[node].usable

    def admit(self, job: str, order: int, user: str, spec: JobSpec) -> Request:
        """Settle a new job's queue and label, or raise JobRejected if it could never run."""
        label = spec.node_label or ""
        needed = 1 if spec.mode is Mode.INDEPENDENT else spec.min_workers
        nodes = [node.spec for node in self._nodes.values() if node.spec.label == label]
        room = sum(spec.resources.count_in(node.resources) for node in nodes)
        if room < needed:
            raise JobRejected(
                f"the job needs {counted(needed, 'worker')} of {spec.resources} at once, but the "
                f"cluster has room for {room}. Ask for fewer or smaller workers."
            )
        return Request(
            job=job,
            order=order,
            user=user,
            queue=spec.queue or "default",
            label=label,
            mode=spec.mode,
            min_workers=spec.min_workers,
            max_workers=spec.max_workers,
            resources=spec.resources,
            priority=spec.priority,
            time_limit=spec.time_limit,
        )

    def add_job(self, request: Request) -> None:
        self._jobs[request.job] = request

    def remove_job(self, job: str) -> None:
        """Forget a job that holds no room."""
        del self._jobs[job]
        self._asks.pop(job, None)

    def ask(self, job: str, at_least: int, at_most: int) -> None:
        """Replace a job's wish for more workers. It gets `at_least` of them at once, or none."""
        if at_most:
            self._asks[job] = at_least, at_most
        else:
            self._asks.pop(job, None)

    def restore(self, allocation: Allocation) -> None:
        """Account for room that is held already."""
        node = self._nodes[allocation.node]
        node.free = node.free.minus(self._jobs[allocation.job].resources)
        node.busy_gpus.update(allocation.gpus)
        self._serial = max(self._serial, allocation.serial)

    def release(self, allocation: Allocation) -> None:
        node = self._nodes[allocation.node]
        node.free = node.free.plus(self._jobs[allocation.job].resources)
        node.busy_gpus.difference_update(allocation.gpus)

    def schedule(self, now: float) -> list[Allocation]:
        """Grant what fits. A job that is granted anything must ask again for the rest."""
        granted: list[Allocation] = []
        waiting = [self._jobs[job] for job in self._asks]
        for request in sorted(waiting, key=lambda request: (-request.priority, request.order)):
            at_least, at_most = self._asks[request.job]
            places = [
                node
                for node in self._nodes.values()
                if node.usable and node.spec.label == request.label
                for _ in range(min(at_most, request.resources.count_in(node.free)))
            ]
            if len(places) >= at_least:
                granted += [self._grant(request, node, now) for node in places[:at_most]]
                del self._asks[request.job]
        return granted

    def _grant(self, request: Request, node: _Node, now: float) -> Allocation:
        idle = [gpu for gpu in range(node.spec.resources.gpus) if gpu not in node.busy_gpus]
        allocation = Allocation(
            serial=self._serial + 1,
            job=request.job,
            node=node.spec.name,
            gpus=tuple(idle[: request.resources.gpus]),
            since=now,
        )
        self.restore(allocation)
        return allocation
