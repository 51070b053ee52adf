"""The division of this machine's GPUs among its local nodes, and among their workers."""

import itertools
import logging
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from shoal.controller.sessions.node_tracker import NodeTracker
from shoal.controller.storage.committer import Committer
from shoal.errors import ConfigError
from shoal.lifecycle import Effects, Worker
from shoal.node.gpus import MachineGpus
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.util.units import counted

logger = logging.getLogger(__name__)


class LocalGpus:
    """Gives each local node GPUs of its own, and each worker some of its node's.

    The scheduler only counts a node's GPUs. Their names are stored with the node and with the
    worker, so both keep them across a restart. A GPU that a changed config moves to another node
    counts as taken there until its worker has ended.

    With `warns`, the log says so if the machine uses MIG or has too few GPUs.
    """

    def __init__(self, committer: Committer, node_tracker: NodeTracker, *, warns: bool) -> None:
        self._cluster = committer.cluster
        self._node_tracker = node_tracker
        self._warns = warns
        self._is_first = True
        self._held: dict[tuple[str, int], Worker] = {}
        self._attempts: dict[tuple[str, int], int] = {}  # of each worker in `_held`, as last seen
        committer.preparers.append(self._name_gpus)

    def declare(self, specs: Sequence[NodeSpec]) -> None:
        """Declare these nodes to the node tracker, each with the names of its GPUs.

        If they have more GPUs than the machine, a reload raises ConfigError. The first call cuts
        them down and warns, so that running jobs are adopted even after a GPU has failed.
        """
        self._held = {
            (job.id, worker.slot): worker
            for job in self._cluster.jobs.values()
            for worker in job.holding.values()
            if worker.gpus
        }
        self._attempts = {key: worker.attempt for key, worker in self._held.items()}
        wanted = sum(spec.resources.gpus for spec in specs)
        if wanted or self._held or (self._warns and self._is_first):
            machine = MachineGpus()
            self._check(machine, wanted)
            for worker in self._held.values():
                # Release 0.1.0 stored only a GPU's place in the list.
                worker.external_gpus = tuple(
                    machine.at_index(gpu) if isinstance(gpu, int) else machine.identify(gpu) or gpu
                    for gpu in worker.gpus
                )
            specs = self._divide(specs, machine, wanted)
        self._node_tracker.declare(specs)
        self._is_first = False
        self._count_taken()

    def _check(self, machine: MachineGpus, wanted: int) -> None:
        if self._warns and (warning := machine.mig_warning()):
            logger.warning("%s", warning)
        if machine.is_known and wanted > len(machine.names):
            fault = f"the nodes have {counted(wanted, 'GPU')} in all, and {machine.describe()}."
            if not self._is_first:
                raise ConfigError(f"{fault} Lower their gpus. The old config stays in force.")
            if self._warns:
                logger.warning("%s The rest are left out: lower gpus in the config.", fault)

    def _divide(
        self, specs: Sequence[NodeSpec], machine: MachineGpus, wanted: int
    ) -> list[NodeSpec]:
        """Return the nodes with disjoint GPUs. Each keeps those that it had, as far as it can."""
        earlier = {name: spec.gpu_names for name, spec in self._node_tracker.specs.items()}
        holder = dict(self._holdings())
        names = machine.names
        if not machine.is_known:
            kept = [name for spec in specs for name in earlier.get(spec.name, ())]
            names = sorted({*map(str, range(wanted)), *filter(str.isdecimal, kept)}, key=int)
        free = dict.fromkeys(names)
        shares: dict[str, list[str]] = {spec.name: [] for spec in specs}

        def take(spec: NodeSpec, candidates: Iterator[str]) -> None:
            share = shares[spec.name]
            for name in list(itertools.islice(candidates, spec.resources.gpus - len(share))):
                share.append(name)
                del free[name]

        for spec in specs:
            had = [machine.identify(name) or name for name in earlier.get(spec.name, ())]
            had.sort(key=lambda name: holder.get(name) != spec.name)
            take(spec, (name for name in dict.fromkeys(had) if name in free))
        for spec in specs:
            take(spec, (name for name in holder if holder[name] == spec.name and name in free))
        for spec in specs:
            take(spec, (name for name in free if name not in holder))
        for spec in specs:
            take(spec, iter(free))
        order = {name: index for index, name in enumerate(names)}
        return [
            replace(
                spec,
                resources=spec.resources._replace(gpus=len(shares[spec.name])),
                gpu_names=tuple(sorted(shares[spec.name], key=order.__getitem__)),
            )
            for spec in specs
        ]

    def _name_gpus(self, effects: Effects) -> None:
        """Give newly allocated workers their GPUs, and take back those of workers that ended."""
        changed = {
            key: worker
            for key, worker in effects.workers.items()
            if key in self._held or worker.gpus
        }
        if not changed or self._is_first:
            return
        self._held = {key: worker for key, worker in (self._held | changed).items() if worker.gpus}
        busy = {name for name, _ in self._holdings()}
        for key, worker in sorted(changed.items()):
            restarts = self._attempts.pop(key, None) != worker.attempt
            if worker.allocation is None:
                continue
            self._attempts[key] = worker.attempt
            own, count = self._node_tracker.specs[worker.node].gpu_names, len(worker.gpus)
            held = worker.external_gpus or ()
            # A worker that restarts in place gives up a GPU that its node has lost meanwhile.
            if not held or (restarts and not set(held) <= set(own)):
                idle = [name for name in own if name in held or name not in busy]
                assert held or len(idle) >= count
                worker.external_gpus = tuple(idle[:count]) if len(idle) >= count else held
                busy.update(worker.external_gpus)
        self._count_taken()

    def _holdings(self) -> Iterator[tuple[str, str]]:
        """Yield the name of each GPU that a worker holds, and that worker's node."""
        for worker in self._held.values():
            yield from ((name, worker.node) for name in worker.external_gpus or ())

    def _count_taken(self) -> None:
        """Tell the scheduler how many of each node's GPUs only workers of other nodes hold."""
        holdings = set(self._holdings())
        busy = {name for name, _ in holdings}
        self._node_tracker.set_taken(
            {
                node: Resources(
                    gpus=sum(gpu in busy and (gpu, node) not in holdings for gpu in spec.gpu_names)
                )
                for node, spec in self._node_tracker.specs.items()
            }
        )
