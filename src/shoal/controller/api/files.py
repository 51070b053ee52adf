"""Reading the files of a shipped job from the nodes that it ran on."""

from shoal.controller.api.visibility import Visibility
from shoal.controller.sessions.agents import AgentSessions
from shoal.errors import InvalidArgument, NotFound
from shoal.lifecycle import Job
from shoal.protocol.file_part import FilePart
from shoal.records.job_files import FileRequest, parts_of


async def read_file(agents: AgentSessions, visible: Visibility, asked: FileRequest) -> FilePart:
    """Return a part of a file or folder, from the node asked for or else the first that has it."""
    visible.require_full("fetch its files")
    job = visible.job
    if job.spec.bundle is None:
        raise InvalidArgument(
            f"job {job.id} was not submitted with --ship, so it has no folder of its own. It ran "
            f"in {job.spec.directory!r}."
        )
    if job.array is not None:
        raise InvalidArgument(f"job {job.id} is an array. Name one element, as {job.id}_INDEX.")
    parts_of(asked.path)
    if not (nodes := _nodes_of(job)):
        raise NotFound(f"job {job.id} has started no worker, so it has no files.")
    if asked.node is not None:
        if asked.node not in nodes:
            raise NotFound(f"job {job.id} ran on {', '.join(nodes)}, and not on {asked.node!r}.")
        nodes = [asked.node]
    for node in nodes:
        info, data = await agents.read_file(node, job.id, asked)
        if info.kind != "missing":
            break
    return FilePart(info, node, [other for other in nodes if other != node], data)


def _nodes_of(job: Job) -> list[str]:
    """Return the nodes of a job's latest attempts, by worker, and then those of earlier ones."""
    histories = [
        [node for _, node in sorted(worker.moves.items(), reverse=True)]
        for _, worker in sorted(job.workers.items())
    ]
    latest = [node for nodes in histories for node in nodes[:1]]
    return list(dict.fromkeys(latest + [node for nodes in histories for node in nodes]))
