"""The node's end of an exec: a process that runs one more command inside a worker.

It is a child of the worker's supervisor, so the command shares the worker's memory limit and ends
with it. It has its own connection to the controller, so a slow client holds up nothing else.
A step's task is an exec that outlasts that connection, and has the worker's grace when it stops.
"""

import os
import signal
import traceback
from contextlib import suppress

from msgspec.structs import replace

from shoal.errors import ShoalError
from shoal.node import processes
from shoal.node.exec_command import Command
from shoal.node.exec_links import ExecLink, TaskLink
from shoal.node.files import NodeFiles
from shoal.node.start_errors import explain
from shoal.protocol import environment, inheritance, messages
from shoal.protocol.handshake import Rejected
from shoal.protocol.messages import ExecRequest, Launch, StartExec
from shoal.records.jobs import Exit

_OF_THE_API = (environment.ADDRESS, environment.TOKEN)


def start(files: NodeFiles, worker: Launch, order: StartExec) -> int:
    """Fork the process that serves an exec, and return its pid.

    `worker` has the worker's final environment.
    """
    supervisor = os.getpid()
    # A SIGTERM that says that the worker is stopping must wait until there is a command.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    pid = -1
    try:
        if pid := os.fork():
            return pid
    finally:
        if pid:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    try:
        signal.set_wakeup_fd(-1)
        # Copies of the supervisor's descriptors would hide its death from the agent.
        for name in os.listdir("/proc/self/fd"):
            if int(name) > 2:
                with suppress(OSError):
                    os.close(int(name))
        processes.die_with(supervisor)
        processes.adopt_orphans()
        with suppress(OSError, Rejected):
            _serve(files, worker, order)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _serve(files: NodeFiles, worker: Launch, order: StartExec) -> None:
    link = (ExecLink if order.task is None else TaskLink)(files, worker, order)
    # Nothing runs unless the client is still there to say what.
    ending, request = None, None
    while not isinstance(request, ExecRequest):
        request, _ = link.receive() or (None, b"")
        if isinstance(request, messages.ExecSignal) and request.number == signal.SIGKILL:
            ending = Exit(signal=request.number, signalled=True)
        elif isinstance(request, messages.StepStopping):
            return
    launch = _launch_of(worker, order, request)
    link.send(messages.ExecEnded(ending or _run(link, launch, request)))
    link.finish()


def _run(link: ExecLink, launch: Launch, request: ExecRequest) -> Exit:
    try:
        command = Command(link, launch, request)
    except (OSError, ValueError, ShoalError) as error:
        return Exit(code=127, never_started=True, reason=explain(error, launch))
    try:
        link.send(messages.ExecStarted())
        return command.relay()
    finally:
        command.hang_up()


def _launch_of(worker: Launch, order: StartExec, request: ExecRequest) -> Launch:
    """Return a worker's launch with the command, directory and variables that were asked for."""
    directory = os.path.join(worker.directory, request.directory or "").rstrip("/") or "/"
    variables = worker.environment | {"PWD": directory} | request.environment
    if not request.inherits_environment:
        # The request may hold those of another worker, from which it was sent.
        variables = {
            name: value
            for source, is_own in ((request.environment, False), (worker.environment, True))
            for name, value in source.items()
            if is_own == inheritance.is_set_by_shoal(name, in_gang=False)
        } | {"PWD": directory}
        if environment.TOKEN in worker.environment:  # the client's own may be of no use here
            variables |= {k: v for k, v in worker.environment.items() if k in _OF_THE_API}
    if order.task is not None:
        variables[environment.STEP_TASKS] = str(order.step_tasks)
        variables[environment.STEP_WORKERS] = str(order.step_workers)
    if request.gpus is not None:
        visible = worker.environment.get(environment.VISIBLE_GPUS, "").split(",")
        ordinals = worker.environment.get(environment.GPUS, "").split(",")
        own = [visible[int(ordinal)] for ordinal in ordinals if ordinal]
        chosen = [own[position] for position in request.gpus if 0 <= position < len(own)]
        variables[environment.VISIBLE_GPUS] = ",".join(chosen)
        variables[environment.GPUS] = ",".join(map(str, range(len(chosen))))
    umask = worker.umask if request.umask is None else request.umask & 0o777
    return replace(
        worker, command=request.command, directory=directory, environment=variables, umask=umask
    )
