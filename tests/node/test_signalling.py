"""Which of a worker's processes get a signal, under a real supervisor and real wrappers."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from support.cli import TIMEOUT, wait_until

from shoal.node.files import NodeFiles
from shoal.protocol.blocking import Channel
from shoal.protocol.messages import Launch, Signal, Stop
from shoal.records.jobs import WorkerId

WORKER = WorkerId("1", 0, 0)
# It saves for longer than a round takes, and then says what it got and whether its helper lives.
SAVER = """
import os, signal, subprocess, sys, time
arrived, writable = os.pipe()
os.set_blocking(writable, False)
signal.set_wakeup_fd(writable)
signal.signal(getattr(signal, sys.argv[1]), lambda *_: None)
helper = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL)
print("ready", flush=True)
signals = os.read(arrived, 1)
time.sleep(0.7)
os.write(writable, b"\\0")
signals += os.read(arrived, 99)[:-1]
print("saved", list(signals), "helper", helper.poll(), flush=True)
sys.exit(int(sys.argv[2]))
"""
LAUNCHER = "python -c 'import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))'"
POOL = """
import multiprocessing, signal, sys, threading
if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        pool.apply(abs, [0])
        before = multiprocessing.active_children()
        told = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: told.set())
        print("ready", flush=True)
        while not told.wait(0.05):
            pass
        threading.Event().wait(0.7)
        print("saved", pool.apply(abs, [-1]), multiprocessing.active_children() == before)
"""


class Supervised:
    def __init__(self, channel, log):
        self.channel, self._log = channel, log

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    def stop(self, term_in=0.0, kill_in=10 * TIMEOUT, notice=None):
        """Stop the worker and return its exit. By default, to need SIGKILL is to time out."""
        self.channel.send(Stop(WORKER, term_in, kill_in, notice))
        return self.channel.receive()[0].exit


@pytest.fixture(scope="module")
def fork_server(tmp_path_factory):
    files = NodeFiles(tmp_path_factory.mktemp("node"))
    files.job(WORKER.job).mkdir(parents=True)
    agent, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-m", "shoal.node.fork_server", files.root, str(theirs.fileno())]
        server = subprocess.Popen(command, pass_fds=[theirs.fileno()])
    with agent:
        yield files, agent
    server.wait(TIMEOUT)


@pytest.fixture
def supervised(fork_server, tmp_path):
    """Return a context manager that runs a line of bash as a worker, until it prints `ready`."""
    files, agent = fork_server
    (tmp_path / "saver.py").write_text(SAVER)
    (tmp_path / "pool.py").write_text(POOL)
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}

    @contextmanager
    def start(line):
        files.log(WORKER).write_text("")
        ours, theirs = socket.socketpair()
        ours.settimeout(TIMEOUT)
        with theirs:
            socket.send_fds(agent, [b"w"], [theirs.fileno()])
        with closing(Channel(ours)) as channel:
            command, directory = ("bash", "-c", line), str(tmp_path)
            channel.send(
                Launch(worker=WORKER, command=command, directory=directory, environment=variables)
            )
            assert channel.receive()[0].pid
            worker = Supervised(channel, files.log(WORKER))
            wait_until(lambda: "ready" in worker.output)
            yield worker

    return start


WRAPPERS = {
    "exec": "exec env {}",
    "nested shells": "sh -c '{}; echo next'; echo next",
    "a trap that waits for the command": "trap 'exit 143' TERM; {}; echo next",
    "a trap that passes it on": "trap 'kill $!; wait $!; exit $?' TERM; {} & wait",
    "a trap that leaves": "trap 'exit 143' TERM; {} & wait",
    "a trap on exit": "trap 'true' EXIT; {}; echo next",
    "timeout": "exec timeout 600 {}",
    "a launcher": f"{LAUNCHER} sh -c '{{}}; echo next'",
    "tee": "{} 2>&1 | tee copy",
    "tee for the whole script": "exec > >(tee copy); {}; echo next",
    "input from a pipe": "sleep 600 | {}",
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_program_gets_sigterm_once_and_saves_while_its_helper_lives(supervised, wrapper):
    with supervised(WRAPPERS[wrapper].format("python saver.py SIGTERM 7")) as worker:
        ending = worker.stop()
    assert worker.output == "ready\nsaved [15] helper None\n"
    assert ending.signalled
    assert ending.code == (143 if "waits" in wrapper else 7)


@pytest.mark.long
def test_a_program_under_torchrun_gets_sigterm_once_and_keeps_its_helper(supervised):
    launcher = "python -m torch.distributed.run --master-addr 127.0.0.1 --master-port 0"
    with supervised(f"{launcher} saver.py SIGTERM 0; echo next") as worker:
        worker.stop()
    assert "saved [15] helper None\n" in worker.output


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pool_still_works_while_its_owner_saves(supervised, method):
    with supervised(f"python pool.py {method}") as worker:
        assert worker.stop().code == 0
    assert worker.output == "ready\nsaved 1 True\n"


@pytest.mark.parametrize(
    "line",
    [
        "sleep 600 & setsid sleep 600 & (sleep 600 &); echo ready; wait",
        "sleep 600 | cat | (echo ready; sleep 600)",
        f"{LAUNCHER} timeout 600 sh -c 'echo ready; sleep 600; sleep 600'",
        # The child is stopped once it runs its own program, without the shell's handlers.
        "sleep 600 & until grep -q sle /proc/$!/comm; do :; done; kill -STOP $!; echo ready; wait",
    ],
)
def test_programs_without_a_handler_all_end_without_sigkill(supervised, line):
    with supervised(line) as worker:
        assert worker.stop().signal == signal.SIGTERM


def test_what_a_trap_starts_is_left_to_finish(supervised):
    line = "trap 'sleep 1 && echo copied; exit 3' TERM; sh -c 'echo ready; exec sleep 600' & wait"
    with supervised(line) as worker:
        assert worker.stop().code == 3
    assert worker.output == "ready\ncopied\n"


def test_a_program_that_outlives_its_wrapper_and_its_grace_is_reported_as_killed(supervised):
    program = "import signal, time; signal.signal(15, print); print('ready'); time.sleep(600)"
    with supervised(f'python -uc "{program}"; echo next') as worker:
        assert worker.stop(kill_in=1.0).signal == signal.SIGKILL


@pytest.mark.parametrize(
    "wrapper",
    ["exec {}", "trap true EXIT; sleep 600 & {} | tee copy", f"timeout 600 {LAUNCHER} {{}}; exit"],
)
def test_a_notice_signal_reaches_only_the_main_process_and_only_once(supervised, wrapper):
    with supervised(wrapper.format("python saver.py SIGUSR1 0")) as worker:
        late = 5 * TIMEOUT
        worker.channel.send(Stop(WORKER, late, late, signal.SIGUSR1))
        ending = worker.stop(term_in=late, notice=signal.SIGUSR1)
    assert worker.output == "ready\nsaved [10] helper None\n"
    assert (ending.code, ending.signalled) == (0, True)


@pytest.mark.parametrize(
    ("prelude", "code"), [("trap 'exit 5' USR1", 5), ("true", 128 + signal.SIGUSR1)]
)
def test_a_signal_that_no_program_handles_goes_to_a_trap_or_ends_the_program(
    supervised, prelude, code
):
    program = "python -uc 'import time; print(\"ready\"); time.sleep(600)'"
    with supervised(f"{prelude}; {program} & wait $!; exit $?") as worker:
        worker.channel.send(Signal(WORKER, signal.SIGUSR1))
        ending = worker.channel.receive()[0].exit
    assert (ending.code, ending.signalled) == (code, False)


def test_a_program_that_handles_the_signal_and_only_waits_has_its_child_told(supervised):
    handler = "import signal; signal.signal(signal.SIGTERM, lambda *_: None); "
    launcher = LAUNCHER.replace("import", handler + "import")
    with supervised(f"exec {launcher} python saver.py SIGTERM 7") as worker:
        assert worker.stop().code == 7
        assert "saved [15] helper None" in worker.output


def test_a_program_that_saves_through_a_command_keeps_its_helpers(supervised, tmp_path):
    saver = SAVER.replace("time.sleep(0.7)", "subprocess.run(['sleep', '1.2'])")
    (tmp_path / "saver.py").write_text(saver)
    with supervised("exec python saver.py SIGTERM 0") as worker:
        assert worker.stop().code == 0
        assert "saved [15] helper None" in worker.output


def test_a_wrapper_that_is_slow_to_die_does_not_take_its_programs_exit_code(supervised, tmp_path):
    # The shell shares the program's CPU and cannot preempt it, so it is woken but has to wait.
    (tmp_path / "quick.py").write_text(
        "import os, signal\n"
        "for pid in (0, os.getppid()):\n"
        "    os.sched_setaffinity(pid, [min(os.sched_getaffinity(0))])\n"
        "os.sched_setscheduler(os.getppid(), os.SCHED_BATCH, os.sched_param(0))\n"
        "signal.signal(signal.SIGTERM, lambda *_: os._exit(7))\n"
        "print('ready', flush=True)\n"
        "while True:\n"
        "    pass\n"
    )
    for _ in range(10):
        with supervised("python -S quick.py; exit $?") as worker:
            assert worker.stop().code == 7
