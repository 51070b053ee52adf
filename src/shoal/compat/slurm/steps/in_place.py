"""`srun` in a worker of an elastic job, where it becomes the one task that the worker is."""

import errno
import os
import signal
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from shoal.compat.slurm import messages
from shoal.compat.slurm.batch import file_names
from shoal.compat.slurm.messages import UsageError
from shoal.compat.slurm.steps.allocation import Allocation
from shoal.compat.slurm.steps.launch import directory_of, environment_of
from shoal.compat.slurm.steps.settings import Settings
from shoal.compat.slurm.steps.streams import Streams
from shoal.compat.slurm.steps.tasks import tasks_of
from shoal.protocol import environment
from shoal.protocol.codec import decode
from shoal.records.batch import RunInfo
from shoal.records.jobs import WorkerId
from shoal.records.steps import Placement, Step

_COUNTS = ("ntasks", "nodes", "ntasks-per-node")
_OF_A_STEP = ("label", "time", "nodelist", "exclude", "gres", "gpus", "gpus-per-node")


def become_task(settings: Settings, command: Sequence[str]) -> NoReturn:
    """Replace this process by the command, so that the worker's signals reach it directly."""
    for name in _COUNTS:
        if settings.is_typed(name) and settings.text(name) != "1":
            messages.warn(f"--{name} is ignored: each worker of an elastic job runs one task.")
    for name in filter(settings.is_typed, _OF_A_STEP):
        messages.warn(f"--{name} is ignored: in an elastic job, the task is the whole worker.")
    run = decode(Path(os.environ[environment.INFO]).read_bytes(), RunInfo)
    allocation, node = Allocation.of(run), run.nodes[0]
    placement = Placement(
        worker=WorkerId(run.job, 0, 0),
        node=node.name,
        tasks=1,
        resources=node.resources,
        gpus=tuple(range(len(node.gpus))),
    )
    step = Step(job=run.job, number=0, name="", placements=(placement,), started_at=0)
    tasks, directory = tasks_of(step, settings, allocation), directory_of(settings)
    # All workers are task 0, so they share its files.
    streams = Streams(
        settings, tasks, run, step=0, directory=directory, appends=True, cleanup=ExitStack()
    )
    for stream in range(3):
        if (descriptor := streams.in_srun.get((0, stream))) is None:
            path = streams.on_node.get((0, stream), os.devnull)
            descriptor = (
                file_names.open_output(path, appends=True) if stream else os.open(path, os.O_RDONLY)
            )
        os.dup2(descriptor, stream)
    os.chdir(directory)
    own = {
        name: value for name, value in os.environ.items() if name.startswith(("SHOAL_", "CUDA_"))
    }
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the task would too
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), own | environment_of(tasks[0], settings))
    except OSError as error:
        code = error.errno or errno.ENOENT
        raise UsageError(f"execve(): {command[0]}: {error.strerror}", code) from None
