"""The fork server: a small process that forks a supervisor for each worker of a node."""

import errno
import gc
import os
import resource
import select
import signal
import socket
import struct
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from shoal.node import freezes, processes, supervisor_loop
from shoal.node.accounts import privileges
from shoal.node.files import NodeFiles
from shoal.protocol.blocking import Channel
from shoal.protocol.codec import encode
from shoal.protocol.framing import unpack_message
from shoal.protocol.messages import Heartbeat

# An agent's request is one byte with a socket. With this byte, the server first writes on that
# socket the supervisor's pid, or minus the errno of a failed fork. Agents of 0.1.0 send another.
FORK_AND_REPLY = b"p"
# The same, for a supervisor that is to wait for a job that runs under its owner's account.
FORK_SPARE = b"s"
REPLY = struct.Struct("i")
_KILL_INTERVAL = 0.02


def serve(files: NodeFiles, agent: socket.socket) -> None:
    """Fork a supervisor for each socket that the agent passes, and kill a dead one's orphans."""
    _reset_inherited_signals()
    processes.adopt_orphans()
    signals = processes.watch_signals(signal.SIGCHLD)
    # Build the decoder's tables once, not in every fork, and keep the collector off shared pages.
    unpack_message(encode(Heartbeat()))
    gc.freeze()
    supervisors: dict[int, freezes.FreezeTimer] = {}
    watchdog = freezes.AgentWatchdog(agent, freezes.CHECK_INTERVAL)
    has_agent, kills = True, 0  # `kills` counts the rounds of killing orphans, while there are any
    poll = select.poll()
    for source in (agent.fileno(), signals):
        poll.register(source, select.POLLIN)
    # It outlasts the agent, or a supervisor that was killed along with it would leave orphans.
    while has_agent or processes.has_children():
        wait = min(kills * _KILL_INTERVAL or freezes.CHECK_INTERVAL, freezes.CHECK_INTERVAL)
        ready = dict(poll.poll(wait * 1000))
        if signals in ready:
            os.read(signals, 4096)
        for pid, code in processes.reap():
            kills = 1 if code != 0 else kills
            supervisors.pop(pid, None)
        if kills:
            has_orphans = processes.signal_descendants(signal.SIGKILL, spare=supervisors)
            kills = kills + 1 if has_orphans else 0
        if has_agent:
            watchdog.check_if_due()
        elif not ready:
            for timer in supervisors.values():
                if timer.check() > freezes.SHORT_TIMEOUT:
                    processes.kill_tree(timer.pid)
        if agent.fileno() in ready:
            request, descriptors, _, _ = socket.recv_fds(agent, 1, 1)
            if not descriptors:
                has_agent = False
                poll.unregister(agent)
            elif (pid := _fork(files, agent, descriptors[0], request)) > 0:
                supervisors[pid] = freezes.FreezeTimer(pid)


def _fork(files: NodeFiles, agent: socket.socket, descriptor: int, request: bytes) -> int:
    """Fork a supervisor that talks on `descriptor`, and return its pid or minus an errno."""
    with socket.socket(fileno=descriptor) as connection:
        try:
            pid = os.fork()
        except OSError as error:
            pid = -(error.errno or errno.EAGAIN)
        if pid == 0:
            agent.close()
            _become_supervisor(files, connection, is_spare=request == FORK_SPARE)
        if request in (FORK_AND_REPLY, FORK_SPARE):
            with suppress(OSError):
                connection.send(REPLY.pack(pid))
    return pid


def _become_supervisor(files: NodeFiles, connection: socket.socket, *, is_spare: bool) -> NoReturn:
    try:
        if is_spare:
            privileges.warm_up()
        supervisor_loop.supervise(files, Channel(connection))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _reset_inherited_signals() -> None:
    """Restore default signal handling.

    Workers would otherwise inherit what `nohup`, a shell's `&` or Ray ignored or blocked.
    """
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)


def main() -> None:
    """Serve as `python -m shoal.node.fork_server DIRECTORY SOCKET [OPEN_FILES]`."""
    if open_files := sys.argv[3:]:
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(int(open_files[0]), hard), hard))
    serve(NodeFiles(Path(sys.argv[1])), socket.socket(fileno=int(sys.argv[2])))


if __name__ == "__main__":
    main()
