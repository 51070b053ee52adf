"""`srun`: running tasks as a step of the job in SLURM_JOB_ID, or else in a job of their own."""

import os
import re
from collections.abc import Sequence
from contextlib import closing

from shoal.client.connection import ApiConnection
from shoal.client.steps import RunningStep
from shoal.client.streams import ENDING_SIGNALS, Interrupted, handling, leave
from shoal.compat.slurm import VERSION, messages
from shoal.compat.slurm.batch.details import Details
from shoal.compat.slurm.messages import UsageError
from shoal.compat.slurm.steps import own_job
from shoal.compat.slurm.steps.allocation import Allocation
from shoal.compat.slurm.steps.gpus import binding_of
from shoal.compat.slurm.steps.in_place import become_task
from shoal.compat.slurm.steps.launch import run_tasks
from shoal.compat.slurm.steps.settings import Settings
from shoal.compat.slurm.steps.shares import shares_of
from shoal.compat.slurm.submit import options, script
from shoal.compat.slurm.submit.request import read_request
from shoal.compat.slurm.syntax import getopt
from shoal.compat.slurm.syntax.getopt import Given
from shoal.compat.slurm.syntax.ids import job_id, numeric_id
from shoal.errors import InvalidArgument
from shoal.protocol import environment, inheritance
from shoal.records.jobs import MAX_NAME_LENGTH, Mode
from shoal.records.steps import Share, StepSpec

_USAGE = "srun [OPTIONS...] PROGRAM [ARGUMENTS...]"
# These say when a job starts or what it is sent, and a step has no use for them.
_OF_A_JOB = ("dependency", "begin", "hold", "signal")
# These give a step its defaults, so they come only from the caller, who may have unset them.
_DEFAULTS = re.compile(r"SLURM_(NTASKS|NPROCS|CPUS_PER|GPUS|MEM_PER|EXPORT|OPEN_MODE|DISTRIB).*")


def main(argv: list[str]) -> int:
    flags = getopt.parse(argv, options.flags_of("srun"), permute=False)
    if flags.has("help") or flags.has("usage") or flags.has("version"):
        print(VERSION if flags.has("version") else options.help_of("srun", _USAGE))
        return 0
    if flags.last("mpi") == "list":
        print("MPI plugin types are...\n\tnone")
        return 0
    if not flags.words:
        raise UsageError(f"No command given to execute. Usage: {_USAGE}")
    if ":" in flags.words:
        raise UsageError(script.NO_HETEROGENEOUS_JOBS)
    around = os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID")
    named = flags.last("jobid") or around
    try:
        with handling(dict.fromkeys(ENDING_SIGNALS, leave)):
            if not named:
                return _in_own_job(flags.given, flags.words)
            job = job_id(named)
            is_inside = named == around or around == str(numeric_id(job))
            return _in_job(job, flags.given, flags.words, is_inside=is_inside)
    except Interrupted as interruption:
        return 128 + int(interruption.args[0])


def _in_job(job: str, given: list[Given], command: Sequence[str], *, is_inside: bool) -> int:
    request = read_request("srun", [each for each in given if each.name != "overcommit"])
    for notice in request.notices:
        messages.warn(notice)
    for name in filter(request.has, _OF_A_JOB):
        messages.warn(f"--{name} is ignored: it is for a job, and this is a step of job {job}.")
    caller = dict(os.environ) if is_inside else inheritance.inheritable(os.environ)
    if caller.get(environment.JOB_ID) == job and caller.get(environment.MODE) == Mode.ELASTIC:
        become_task(Settings(given, caller), command)
    connection = ApiConnection()
    allocation = Allocation.fetch(connection, job)
    of_job = {k: v for k, v in allocation.variables.items() if not _DEFAULTS.fullmatch(k)}
    settings = Settings(given, of_job | caller if is_inside else caller | of_job)
    try:
        shares = shares_of(settings, allocation)
    except UsageError:
        raise
    except InvalidArgument as error:
        raise UsageError(f"Unable to create step for job {numeric_id(job)}: {error}") from None
    _check(settings, shares)
    # A task that waited for the share of its own step would wait for ever.
    overlaps = settings.is_on("overlap") or (is_inside and "SLURM_STEP_ID" in caller)
    spec = StepSpec(name=_name(settings, command), shares=shares, overlaps=overlaps)
    reasons: list[str] = []

    def on_wait(reason: str) -> None:
        if not (reasons or settings.is_on("quiet") or settings.patience is not None):
            messages.say(
                f"Job {numeric_id(job)} step creation temporarily disabled, retrying "
                "(Requested nodes are busy)"
            )
        reasons.append(reason)

    with closing(RunningStep(connection, job, spec)) as running:
        try:
            step = running.start(on_wait, settings.patience)
        except TimeoutError:
            raise UsageError(
                f"Unable to create step for job {numeric_id(job)}: Requested nodes are busy"
            ) from None
        if reasons and not settings.is_on("quiet"):
            messages.say(f"Step created for job {numeric_id(job)}")
        return run_tasks(connection, running, step, allocation, settings, command)


def _in_own_job(given: list[Given], command: Sequence[str]) -> int:
    from_variables = [*options.from_environment("srun", os.environ), *_counts_in_variables()]
    request = read_request("srun", [*from_variables, *given])
    # The job has the time limit, and a step's own would come first.
    given = [each for each in given if each.name != "time"]
    settings, connection = Settings(given, os.environ), ApiConnection()
    spec = own_job.describe(connection, request, _name(settings, command))
    counts = Details.of(spec.annotations).tasks
    shares = tuple(Share(tasks=count, workers=(slot,)) for slot, count in enumerate(counts))
    _check(settings, shares)
    holder = StepSpec(name=spec.name, shares=shares, holds_job=True)
    waiting = settings.patience, settings.is_on("quiet")
    with own_job.held(connection, spec, holder, *waiting) as (running, step):
        allocation = Allocation.fetch(connection, step.job)
        settings = Settings(given, own_job.caller_variables() | allocation.variables)
        return run_tasks(connection, running, step, allocation, settings, command)


def _counts_in_variables() -> list[Given]:
    names = {"SLURM_NNODES": "nodes", "SLURM_NTASKS": "ntasks"}
    names |= {"SLURM_NTASKS_PER_NODE": "ntasks-per-node", "SRUN_CPUS_PER_TASK": "cpus-per-task"}
    return [Given(name, os.environ[key], key) for key, name in names.items() if os.environ.get(key)]


def _check(settings: Settings, shares: Sequence[Share]) -> None:
    """Refuse a bad value before the step waits or starts, and warn of an MPI that is not there."""
    _ = binding_of(settings), settings.plane, settings.appends, settings.count("wait", 0)
    if settings.text("mpi") not in ("", "none") and sum(share.tasks for share in shares) > 1:
        messages.warn(
            f"--mpi={settings.text('mpi')} is ignored: shoal has no PMI server, so MPI would see "
            "each task as a job of its own. Start an MPI program with mpirun."
        )


def _name(settings: Settings, command: Sequence[str]) -> str:
    return (settings.text("job-name") or os.path.basename(command[0]))[:MAX_NAME_LENGTH]
