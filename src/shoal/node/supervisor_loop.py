"""The life of a supervisor's process: it takes a `Launch`, prepares for it, runs it and reports.

After that it may be given another, since forking a supervisor costs more than a short command does.
One that has taken on the account of a job's owner is given no other.
"""

import os
from contextlib import suppress

from msgspec.structs import replace

from shoal.errors import PeerLost, ShoalError, Unavailable
from shoal.node import batch_files, bundles, processes
from shoal.node.accounts import privileges
from shoal.node.files import NodeFiles
from shoal.node.start_errors import explain
from shoal.node.supervisor import READY, Supervisor
from shoal.node.worker_files import WorkerFiles
from shoal.node.worker_variables import owner_variables
from shoal.protocol.blocking import Channel
from shoal.protocol.messages import Launch, WorkerReport
from shoal.records.jobs import Exit


def supervise(files: NodeFiles, agent: Channel) -> None:
    """Run the workers that `agent` asks for, one after another, until it hangs up."""
    os.setsid()
    processes.adopt_orphans()
    while True:
        try:
            order = agent.receive()[0]
        except ConnectionError:
            return
        # Any other order is for a worker that ended while the order was on its way.
        if isinstance(order, Launch) and not _run(files, agent, order):
            return


def _run(files: NodeFiles, agent: Channel, launch: Launch) -> bool:
    """Run a worker to its end, and report on it. False if this process must not run another."""
    is_ready = False
    port = int(launch.environment["MASTER_PORT"]) if launch.pick_port else None
    stored = WorkerFiles(files, launch)
    try:
        files = files.for_job(launch.worker.job)
        log = stored.open_log()
        if launch.user:
            launch = _as_owner(files, launch)
        launch = batch_files.prepared(launch, files.scratch(launch.worker))
        if launch.is_shipped:
            launch = bundles.in_bundle(files, agent, launch)
        supervisor = Supervisor(files, agent, launch, log)
    except PeerLost as error:
        report = WorkerReport(launch.worker, exit=Exit(lost=True, reason=str(error)))
    except (OSError, ValueError, ShoalError) as error:
        ending = Exit(code=127, never_started=True, reason=explain(error, launch))
        report = WorkerReport(launch.worker, exit=ending)
    else:
        with suppress(OSError):
            agent.send(WorkerReport(launch.worker, supervisor.process.pid, port))
        report = WorkerReport(launch.worker, supervisor.process.pid, port, supervisor.watch())
        # A download or the GPUs' driver may have left something in this process.
        is_ready = supervisor.close() and not (launch.is_shipped or launch.gpus or launch.user)
    files.remove_scratch(files.scratch(launch.worker))
    # On disk, the report reaches the controller even if the agent is gone before it returns.
    with suppress(OSError):
        stored.store(report)
    with suppress(OSError):
        agent.send(report, READY if is_ready else b"")
    return is_ready


def _as_owner(files: NodeFiles, launch: Launch) -> Launch:
    """Change to the account of a job's owner, and return `launch` with that account's variables."""
    job = launch.worker.job
    if (workspace := files.workspace(job)) == files.job(job):
        raise Unavailable("its folder was deleted from its node's temporary files")
    if launch.gpus and not launch.gpus_are_named:
        import pynvml  # noqa: F401  (the owner may not be able to read it)
    account = privileges.become(launch.user, workspace)
    return replace(launch, environment=owner_variables(launch, account))
