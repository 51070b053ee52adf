"""`sbatch`: submitting a batch script."""

import os
import sys
from datetime import datetime

from shoal.client.connection import ApiConnection
from shoal.client.remote import RemoteJobs
from shoal.compat.slurm import VERSION, messages
from shoal.compat.slurm.batch import launcher
from shoal.compat.slurm.batch.details import Details
from shoal.compat.slurm.messages import UsageError
from shoal.compat.slurm.submit import options, script, submission
from shoal.compat.slurm.submit.request import read_request
from shoal.compat.slurm.submit.site import Site
from shoal.compat.slurm.syntax import getopt
from shoal.errors import Forbidden, JobRejected
from shoal.protocol.api import LONGEST_WAIT, JobStatus, all_elements
from shoal.records.jobs import JobSpec, JobState

_USAGE = "sbatch [OPTIONS...] [SCRIPT [ARGUMENTS...]]"


def main(argv: list[str]) -> int:
    flags = script.parse_options(argv)
    if flags.has("help") or flags.has("usage") or flags.has("version"):
        print(VERSION if flags.has("version") else options.help_of("sbatch", _USAGE))
        return 0
    text, name, path = _script(flags)
    header = script.read_header(text)
    for warning in header.warnings:
        messages.warn(warning)
    from_variables = options.from_environment("sbatch", os.environ)
    request = read_request("sbatch", [*header.given, *from_variables, *flags.given])
    connection = ApiConnection()
    command = (*launcher.COMMAND, *flags.words[1:])
    spec = submission.describe_job(
        request, Site.fetch(connection), name=name, command=command, script=text, path=path
    )
    if b"#SHOAL" in text:
        from shoal.compat.slurm.submit import directives

        spec = directives.apply(text, spec)
    try:
        if request.has("test-only"):
            return _test_only(connection, spec)
        job = submission.submit(connection, spec)
    except (JobRejected, Forbidden) as error:
        has_workers = spec.is_batch and "worker" in str(error)
        note = "\nA worker is the job's share of one node." if has_workers else ""
        raise UsageError(f"Batch job submission failed: {error}{note}") from None
    if request.has("parsable"):
        print(job, flush=True)
    elif not request.has("quiet"):
        print(f"Submitted batch job {job}", flush=True)
    return _wait(RemoteJobs(connection), job) if request.has("wait") else 0


def _script(flags: getopt.Parsed) -> tuple[bytes, str, str]:
    """Return the script, the job's default name, and the script's path if it has one."""
    if (wrapped := flags.last("wrap")) is not None:
        if flags.words:
            raise UsageError(
                "Script arguments not permitted with --wrap option. Quote the whole command."
            )
        text = f"#!/bin/sh\n# This script was created by sbatch --wrap.\n\n{wrapped}\n"
        return os.fsencode(text), "wrap", ""
    if not flags.words:
        return script.read_stream(sys.stdin.buffer), "", ""
    path = flags.words[0]
    if path == ":":
        raise UsageError(script.NO_HETEROGENEOUS_JOBS)
    if "/" not in path and not os.path.exists(path):
        from shutil import which

        path = which(path, os.R_OK) or path
    return script.read_file(path), os.path.basename(path), os.path.abspath(path)


def _test_only(connection: ApiConnection, spec: JobSpec) -> int:
    connection.call(
        "POST", "/admission", None, body=submission.with_known_dependencies(connection, spec)
    )
    start = datetime.fromtimestamp(spec.begin) if spec.begin else datetime.now()
    messages.say(
        f"Job 0 to start at {start:%Y-%m-%dT%H:%M:%S} or later using "
        f"{spec.resources.cpus * spec.min_workers} processors in partition "
        f"{Details.of(spec.annotations).partition}"
    )
    return 0


def _wait(jobs: RemoteJobs, job: str) -> int:
    """Wait for a job to end, and return its exit code, or an array's highest."""
    while not (status := jobs.status(job, LONGEST_WAIT)).state.is_final:
        pass
    return max(map(_exit_code, all_elements(jobs, job) if status.array else [status]), default=1)


def _exit_code(status: JobStatus) -> int:
    return 0 if status.state is JobState.SUCCEEDED else status.exit_code or 1
