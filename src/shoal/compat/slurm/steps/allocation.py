"""A running job as `srun` and `salloc` see it: its nodes, and the variables that describe it."""

from typing import NamedTuple, Self

from shoal.client.connection import ApiConnection
from shoal.client.remote import RemoteJobs
from shoal.compat.slurm.batch.details import Details
from shoal.compat.slurm.batch.hosts import host_of, node_of
from shoal.compat.slurm.batch.job_variables import job_variables
from shoal.compat.slurm.steps.layout import Node
from shoal.compat.slurm.syntax.ids import numeric_id
from shoal.errors import InvalidArgument, NotFound
from shoal.protocol.api import JobStatus, NodeStatus, WorkerStatus
from shoal.records.batch import HeldNode, RunInfo
from shoal.records.jobs import JobState
from shoal.resources import Resources


class Allocation(NamedTuple):
    """A job's present run. `nodes` and `run.nodes` both have an entry for each of its workers."""

    run: RunInfo
    nodes: tuple[Node, ...]

    @classmethod
    def of(cls, run: RunInfo, slots: list[int] | None = None) -> Self:
        nodes = (
            Node(
                worker=slot,
                host=host_of(held),
                cpus=max(1, int(held.resources.cpus)),
                holds=held.resources,
                gpus=held.gpus,
            )
            for slot, held in zip(slots or range(len(run.nodes)), run.nodes, strict=True)
        )
        return cls(run, tuple(nodes))

    @classmethod
    def fetch(cls, connection: ApiConnection, job: str) -> Self:
        """Ask the controller for a job's allocation. Raises InvalidArgument unless it has one."""
        status = _running(connection, job)
        known = {
            node.name: node
            for node in connection.call("GET", "/nodes", list[NodeStatus], retry=True)
        }
        workers = [worker for worker in status.workers if worker.node in known]
        run = RunInfo(
            job=status.id,
            name=status.name,
            user=status.user,
            queue=status.queue,
            nodes=tuple(
                HeldNode(
                    worker.node, known[worker.node].address, _held(status, worker), worker.gpus
                )
                for worker in workers
            ),
            requeues=status.requeues,
            started_at=status.started_at or 0.0,
            time_limit=status.time_limit,
            annotations=status.annotations,
        )
        return cls.of(run, [worker.worker for worker in workers])

    @property
    def details(self) -> Details:
        return Details.of(self.run.annotations)

    @property
    def variables(self) -> dict[str, str]:
        return job_variables(self.run)

    def host_named(self, text: str) -> str:
        """Return the host name of the node that a user calls `text`, or else `text` itself."""
        name = node_of(text, self.run.nodes)
        return next((host_of(held) for held in self.run.nodes if held.name == name), text)


def _held(status: JobStatus, worker: WorkerStatus) -> Resources:
    amount = worker.whole_node or status.per_worker
    return Resources.of(amount.cpus, amount.memory, amount.gpus)


def _running(connection: ApiConnection, job: str) -> JobStatus:
    number = numeric_id(job)
    advice = "To start a job of its own, unset SLURM_JOB_ID and SLURM_JOBID."
    try:
        status = RemoteJobs(connection).status(job)
    except NotFound:
        raise InvalidArgument(
            f"Unable to confirm allocation for job {number}: Invalid job id specified. {advice}"
        ) from None
    if status.array is not None:
        raise InvalidArgument(f"job {job} is an array. Name one element, as --jobid={job}_INDEX.")
    if status.state.is_final:
        raise InvalidArgument(f"Slurm job {number} has expired. {advice}")
    if status.state is JobState.QUEUED:
        raise InvalidArgument(
            f"Unable to confirm allocation for job {number}: Job is pending execution"
        )
    return status
