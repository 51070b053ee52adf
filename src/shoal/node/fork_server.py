"""The fork server: a small process that forks a supervisor for each worker of a node."""

import gc
import os
import select
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from shoal.node import processes, supervisor
from shoal.node.files import NodeFiles
from shoal.protocol.blocking import Channel
from shoal.protocol.codec import encode
from shoal.protocol.framing import unpack_message
from shoal.protocol.messages import Heartbeat


def serve(files: NodeFiles, agent: socket.socket) -> None:
    """Fork a supervisor for each socket that the agent passes, and kill a dead one's orphans."""
    _reset_inherited_signals()
    processes.adopt_orphans()
    signals = processes.watch_signals(signal.SIGCHLD)
    # Build the decoder's tables once, not in every fork, and keep the collector off shared pages.
    unpack_message(encode(Heartbeat()))
    gc.freeze()
    supervisors: set[int] = set()
    has_orphans = False
    sources: list[socket.socket | int] = [agent, signals]
    # It outlasts the agent, or a supervisor that was killed along with it would leave orphans.
    while agent in sources or processes.has_children():
        ready, _, _ = select.select(sources, [], [], 0.02 if has_orphans else None)
        if signals in ready:
            os.read(signals, 4096)
        for pid, code in processes.reap():
            has_orphans = has_orphans or code != 0
            supervisors.discard(pid)
        if has_orphans:
            has_orphans = processes.signal_descendants(signal.SIGKILL, spare=supervisors)
        if agent in ready:
            _, descriptors, _, _ = socket.recv_fds(agent, 1, 1)
            if not descriptors:
                sources.remove(agent)
                continue
            with socket.socket(fileno=descriptors[0]) as connection:
                try:
                    pid = os.fork()
                except OSError:
                    traceback.print_exc()
                    continue
                if pid == 0:
                    agent.close()
                    _become_supervisor(files, connection)
                supervisors.add(pid)


def _become_supervisor(files: NodeFiles, connection: socket.socket) -> NoReturn:
    try:
        supervisor.supervise(files, Channel(connection))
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
    serve(NodeFiles(Path(sys.argv[1])), socket.socket(fileno=int(sys.argv[2])))


if __name__ == "__main__":
    main()
