"""The fork server, under its own module name and the one by which agents of 0.1.0 start it."""

import os
import socket
import subprocess
import sys
from contextlib import closing

import pytest
from support.cli import TIMEOUT

from shoal.node.files import NodeFiles
from shoal.protocol.blocking import Channel
from shoal.protocol.messages import Launch
from shoal.records.jobs import WorkerId

WORKER = WorkerId("1", 0, 0)


@pytest.mark.parametrize("module", ["shoal.node.fork_server", "shoal.node.keeper"])
def test_the_fork_server_runs_a_worker_and_exits_after_its_agent(module, tmp_path):
    files = NodeFiles(tmp_path)
    files.job(WORKER.job).mkdir(parents=True)
    agent, server_end = socket.socketpair()
    with server_end:
        command = [sys.executable, "-P", "-m", module, tmp_path, str(server_end.fileno())]
        server = subprocess.Popen(command, pass_fds=[server_end.fileno()])
    ours, theirs = socket.socketpair()
    ours.settimeout(TIMEOUT)
    with agent, closing(Channel(ours)) as supervisor:
        with theirs:
            socket.send_fds(agent, [b"w"], [theirs.fileno()])
        supervisor.send(
            Launch(
                worker=WORKER,
                command=("sh", "-c", "echo $$; exit 3"),
                directory=str(tmp_path),
                environment={"PATH": os.defpath},
            )
        )
        started, ended = supervisor.receive()[0], supervisor.receive()[0]
    assert server.wait(TIMEOUT) == 0
    assert ended.exit.code == 3
    assert files.log(WORKER).read_text() == f"{started.pid}\n"
