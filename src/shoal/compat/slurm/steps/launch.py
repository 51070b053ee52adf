"""Starting the tasks of a step that has its share, and seeing them to their end."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from shoal.client.connection import ApiConnection
from shoal.client.remote import RemoteJobs
from shoal.client.steps import RunningStep
from shoal.client.streams import terminal_size
from shoal.compat.slurm.steps.allocation import Allocation
from shoal.compat.slurm.steps.relay import Relay
from shoal.compat.slurm.steps.settings import Settings
from shoal.compat.slurm.steps.streams import Streams
from shoal.compat.slurm.steps.tasks import Task, tasks_of
from shoal.compat.slurm.submit import exports
from shoal.compat.slurm.syntax.ids import numeric_id
from shoal.errors import ShoalError
from shoal.protocol.inheritance import current_umask
from shoal.protocol.messages import ExecRequest
from shoal.records.steps import Step, shell_status

# Whatever --export says, a task gets these, or it could not even find its program.
_ALWAYS = ("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TMPDIR")


def run_tasks(
    connection: ApiConnection,
    running: RunningStep,
    step: Step,
    allocation: Allocation,
    settings: Settings,
    command: Sequence[str],
) -> int:
    """Run a command as each of a step's tasks, end the step, and return `srun`'s exit code."""
    tasks = tasks_of(step, settings, allocation)
    directory, appends = directory_of(settings), bool(settings.appends)
    umask, has_terminal = current_umask(), settings.is_on("pty")

    def is_job_stopping() -> bool:
        # The signal of a stop may come before the word of it does.
        return bool(running.stop_reason) or _is_stopping(connection, step.job)

    with ExitStack() as cleanup:
        streams = Streams(
            settings,
            tasks,
            allocation.run,
            step=step.number,
            directory=directory,
            appends=appends,
            cleanup=cleanup,
        )
        requests = [
            ExecRequest(
                command=tuple(command),
                environment=environment_of(task, settings),
                inherits_environment=False,
                directory=directory,
                terminal=terminal_size() if has_terminal and not task.rank else None,
                gpus=task.gpus,
                stdin=streams.on_node.get((index, 0)),
                stdout=streams.on_node.get((index, 1)),
                stderr=streams.on_node.get((index, 2)),
                appends=appends,
                umask=umask,
            )
            for index, task in enumerate(tasks)
        ]
        label = f"StepId={numeric_id(step.job)}.{step.number}"
        relay = Relay(running, label, tasks, settings, is_job_stopping)
        ending = relay.run(requests, streams)
    running.close(ending, is_cancelled=relay.is_cancelled)
    return shell_status(ending)


def directory_of(settings: Settings) -> str:
    return os.path.normpath(os.path.join(os.getcwd(), settings.text("chdir")))


def environment_of(task: Task, settings: Settings) -> dict[str, str]:
    """Return a task's environment: the caller's as far as `--export` says, and its own over it."""
    export = settings.get("export", exports.parse_export) or exports.Export()
    passed: Mapping[str, str] = {
        name: value
        for name, value in settings.variables.items()
        if export.base == "ALL" or name.startswith("SLURM") or name in _ALWAYS
    }
    variables = {**passed, **exports.named_variables(export, settings.variables), **task.variables}
    return {name: value for name, value in variables.items() if task.variables.get(name) != ""}


def _is_stopping(connection: ApiConnection, job: str) -> bool:
    try:
        status = RemoteJobs(connection).status(job, retry=False)
    except ShoalError:
        return False
    return status.is_stopping or any(worker.leaving for worker in status.workers)
