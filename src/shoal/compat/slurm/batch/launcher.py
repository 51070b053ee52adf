"""The command of a batch job: it sets Slurm's variables, opens the output and becomes the script.

Its arguments are the script's.
"""

import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from shoal.compat.slurm.batch import file_names
from shoal.compat.slurm.batch.details import Details
from shoal.compat.slurm.batch.hosts import host_of
from shoal.compat.slurm.batch.job_variables import script_variables
from shoal.compat.slurm.syntax.ids import numeric_id
from shoal.protocol import environment
from shoal.protocol.codec import decode, encode
from shoal.records.batch import CANCELLED, NODE_PYTHON, REQUEUED, Cause, RunInfo, StopNotes

# Queued jobs store this, so the module must stay importable under this name.
COMMAND = (NODE_PYTHON, "shoal.compat.slurm.batch.launcher")

# These describe the job from which this one was submitted, if any.
_OF_ANOTHER_JOB = re.compile(r"SLURM_(ARRAY_.*|RESTART_COUNT|JOB_(GPUS|END_TIME)|GPUS_ON_NODE)")


def main(arguments: list[str]) -> NoReturn:
    run = decode(Path(os.environ[environment.INFO]).read_bytes(), RunInfo)
    script = os.environ[environment.SCRIPT]
    variables = _environment(run)
    _redirect(run)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and a child would too
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(script, [script, *arguments], variables)
    except OSError as error:
        shebang = Path(script).read_bytes().partition(b"\n")[0][:200].decode(errors="replace")
        _fail(
            f"cannot run the script: {error.strerror}. Check that its first line, {shebang!r}, "
            "names a program that this node has.",
            error.errno or 1,
        )


def _environment(run: RunInfo) -> dict[str, str]:
    # Python may have added a locale to `os.environ`. The kernel has what the job was given.
    given = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    pairs = (entry.partition("=") for entry in given if entry)
    variables = {name: value for name, _, value in pairs if not _OF_ANOTHER_JOB.fullmatch(name)}
    own = {
        "SLURM_TASK_PID": str(os.getpid()),
        "SLURM_JOB_UID": str(os.getuid()),
        "SLURM_JOB_GID": str(os.getgid()),
        "ENVIRONMENT": "BATCH",
        "HOSTNAME": host_of(run.nodes[0]),
    }
    return {"TMPDIR": "/tmp"} | variables | script_variables(run) | own


def _redirect(run: RunInfo) -> None:
    """Put the job's files in place of this process's stdin, stdout and stderr."""
    details = Details.of(run.annotations)
    stdin, stdout, stderr = (
        file_names.expand(
            each, job=run.job, name=run.name, user=run.user, host=host_of(run.nodes[0])
        )
        for each in file_names.script_patterns(details, run.job)
    )
    # The workers of a job that is not a batch job each run the script, and share its files.
    is_shared = os.environ.get(environment.MODE) != "gang"
    try:
        outputs = [
            file_names.open_output(path, appends=details.appends or is_shared)
            for path in (stdout, stderr)
        ]
        os.dup2(os.open(stdin, os.O_RDONLY), 0)
    except OSError as error:
        _fail(
            f"cannot open {error.filename!r}: {error.strerror}. "
            "Check the job's --output, --error and --input.",
            1,
        )
    print(f"[shoal: the script writes to {os.path.abspath(stdout)!r}]", flush=True)
    os.dup2(outputs[0], 1)
    os.dup2(outputs[1], 2)
    _leave_stop_notes(run, os.path.realpath(stderr))


def _leave_stop_notes(run: RunInfo, path: str) -> None:
    """Have the node say in Slurm's words why it stops the job. People and tools search for them."""
    job, host = numeric_id(run.job), host_of(run.nodes[0])
    endings = {
        CANCELLED: "",
        REQUEUED: " DUE TO JOB REQUEUE",
        Cause.TIME_LIMIT: " DUE TO TIME LIMIT",
        Cause.PREEMPTED: " DUE TO PREEMPTION",
        Cause.NODE_LOST: " DUE TO NODE FAILURE",
    }
    lines = {
        why: f"slurmstepd: error: *** JOB {job} ON {host} CANCELLED AT {{time}}{ending} ***"
        for why, ending in endings.items()
    }
    lines[Cause.MEMORY] = (
        f"slurmstepd: error: Detected 1 oom-kill event(s) in StepId={job}.batch. "
        "The job ran out of memory: raise its --mem."
    )
    with suppress(OSError):
        notes = StopNotes(path, {str(why): line for why, line in lines.items()})
        Path(os.environ[environment.SCRATCH], notes.FILE).write_bytes(encode(notes))


def _fail(message: str, code: int) -> NoReturn:
    print(f"sbatch: error: {message}", file=sys.stderr)
    sys.exit(code)


if __name__ == "__main__":
    main(sys.argv[1:])
