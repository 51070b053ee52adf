"""`salloc`: holding a job's resources while a command runs here, whose `srun`s use them."""

import os
import signal
import subprocess
import threading
from collections.abc import Sequence

from shoal.client.connection import ApiConnection
from shoal.client.steps import RunningStep
from shoal.client.streams import ENDING_SIGNALS, Interrupted, handling, leave
from shoal.compat.slurm import VERSION, messages
from shoal.compat.slurm.messages import UsageError
from shoal.compat.slurm.steps import own_job
from shoal.compat.slurm.steps.allocation import Allocation
from shoal.compat.slurm.steps.settings import Settings
from shoal.compat.slurm.submit import options, script
from shoal.compat.slurm.submit.request import Request, read_request
from shoal.compat.slurm.syntax import getopt
from shoal.records.jobs import Exit
from shoal.records.steps import StepSpec, shell_status

_USAGE = "salloc [OPTIONS...] [COMMAND [ARGUMENTS...]]"


def main(argv: list[str]) -> int:
    flags = getopt.parse(argv, options.flags_of("salloc"), permute=False)
    if flags.has("help") or flags.has("usage") or flags.has("version"):
        print(VERSION if flags.has("version") else options.help_of("salloc", _USAGE))
        return 0
    if flags.words[:1] == [":"]:
        raise UsageError(script.NO_HETEROGENEOUS_JOBS)
    request = read_request("salloc", options.from_environment("salloc", os.environ) + flags.given)
    try:
        with handling(dict.fromkeys(ENDING_SIGNALS, leave)):
            return _allocate(request, flags.words, Settings(flags.given, {}).patience)
    except Interrupted as interruption:
        return 128 + int(interruption.args[0])


def _allocate(request: Request, words: Sequence[str], patience: int | None) -> int:
    def say(message: str) -> None:
        if not request.has("quiet"):
            messages.say(message)

    connection = ApiConnection()
    if request.has("no-shell"):
        spec = own_job.describe(connection, request, "no-shell")
        say(f"Granted job allocation {own_job.start_unheld(connection, spec, patience)}")
        return 0
    name = os.path.basename(words[0]) if words else "interactive"
    spec, holder = own_job.describe(connection, request, name), StepSpec(holds_job=True)
    with own_job.held(connection, spec, holder, patience, request.has("quiet")) as (running, step):
        variables = own_job.caller_variables() | Allocation.fetch(connection, step.job).variables
        say(f"Granted job allocation {step.job}")
        is_over = threading.Event()
        threading.Thread(target=_watch, args=(running, step.job, is_over), daemon=True).start()
        ending = _run(words or [os.environ.get("SHELL") or "/bin/sh"], spec.directory, variables)
        is_over.set()
        if not running.ended.is_set():
            say(f"Relinquishing job allocation {step.job}")
        running.close(ending)
    return shell_status(ending)


def _run(command: Sequence[str], directory: str, variables: dict[str, str]) -> Exit:
    try:
        child = subprocess.Popen(command, cwd=directory, env=variables)
    except OSError as error:
        messages.error(f"Unable to exec command {messages.quoted(command[0])}: {error.strerror}")
        return Exit(code=1)
    # The terminal sends the signals of its keys to the command too.
    keys = dict.fromkeys([signal.SIGINT, signal.SIGQUIT], lambda _: None)
    others = [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2]
    with handling({**keys, **dict.fromkeys(others, child.send_signal)}):
        code = child.wait()
    return Exit(code=code) if code >= 0 else Exit(signal=-code)


def _watch(running: RunningStep, job: str, is_over: threading.Event) -> None:
    """Say so if the job ends before the command does. The command goes on, as under Slurm."""
    running.ended.wait()
    if not is_over.is_set():
        messages.say(f"Job allocation {job} has been revoked: {running.reason or 'it has ended'}")
