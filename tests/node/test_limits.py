"""What counts as a worker's memory, and jobs that meet a limit of their node."""

import asyncio
import ctypes
import fcntl
import os
import resource
import subprocess
import sys
from functools import partial
from textwrap import dedent

import psutil
import pytest
from support.cli import TIMEOUT, shoal_run, shoal_running, wait_until
from support.cluster import cluster_up, is_alive

from shoal.node import memory
from shoal.node.files import NodeFiles
from shoal.node.workers import Workers
from shoal.protocol.messages import Launch
from shoal.records.jobs import WorkerId

SIZE = 200 << 20
FILL = f"for at in range(0, {SIZE}, 4096): pages[at] = 1"


def python(*lines, stay=600):
    return [sys.executable, "-c", "\n".join(["import mmap, time", *lines, f"time.sleep({stay})"])]


def test_a_mapped_file_is_not_a_workers_memory(tmp_path):
    if subprocess.check_output(["stat", "-fc%T", tmp_path]) == b"tmpfs\n":
        pytest.skip("a file on tmpfs is memory")
    with (tmp_path / "data").open("wb") as file:
        file.truncate(SIZE)
    reader = python(
        "file = open('data', 'rb')",
        "pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)",
        f"sum(pages[at] for at in range(0, {SIZE}, 4096))",
        stay=1,
    )
    run = shoal_run("--memory", "100MiB", "--", *reader, cwd=tmp_path)
    assert run.code == 0, run


@pytest.mark.parametrize("flags", ["MAP_PRIVATE", "MAP_SHARED"])
def test_private_and_shared_memory_count(tmp_path, flags):
    hog = python(f"pages = mmap.mmap(-1, {SIZE}, mmap.{flags})", FILL)
    run = shoal_run("--memory", "100MiB", "--", *hog, cwd=tmp_path)
    assert (run.code, "over its limit of 100 MiB" in run.stderr) == (137, True), run


def test_the_memory_limit_holds_for_a_process_that_is_not_dumpable(tmp_path):
    prctl, drop_capability = ctypes.CDLL(None).prctl, 24
    sys_ptrace, sys_admin, perfmon = 19, 21, 38
    hog = python(
        "import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)",
        f"pages = mmap.mmap(-1, {SIZE}, mmap.MAP_PRIVATE)",
        FILL,
        stay=10,
    )

    def as_a_user():
        # Each of these lets root read the process anyway. An ordinary user has none to drop.
        for capability in (sys_ptrace, sys_admin, perfmon):
            prctl(drop_capability, capability, 0, 0, 0)

    with shoal_running("--memory", "100MiB", "--", *hog, cwd=tmp_path, preexec_fn=as_a_user) as run:
        assert run.wait().code == 137, run


def test_the_largest_worker_fails_before_its_node_is_full(tmp_path, monkeypatch):
    """The node has 1 GiB, of which other programs use 800 MiB."""
    files, reports = NodeFiles(tmp_path), {}
    commands = [python(), python(f"pages = mmap.mmap(-1, {SIZE})", FILL)]

    def node_usage():
        pids = [report.pid for report in reports.values() if report.pid]
        return (800 << 20) + memory.used_by(pids), 1 << 30

    async def run_until_one_ends():
        workers = Workers(files, lambda report: reports.update({report.worker.job: report}), None)
        guard = asyncio.create_task(workers.guard_memory(0.95))
        for job, command in zip("12", commands, strict=True):
            worker = WorkerId(job, 0, 0)
            workers.launch(Launch(worker=worker, command=command, directory="/", environment={}))
        async with asyncio.timeout(TIMEOUT):
            while len(workers.running) == 2:
                await asyncio.sleep(0.01)
        ended = {job: report.exit for job, report in reports.items() if report.exit}
        guard.cancel()
        await workers.close()
        return ended

    monkeypatch.setattr(memory, "node_usage", node_usage)
    monkeypatch.setattr("shoal.node.workers.raise_open_files_limit", lambda: 1024)
    ((job, ending),) = asyncio.run(run_until_one_ends()).items()
    assert (job, ending.lost, ending.signalled) == ("2", False, False)
    assert "running out of memory" in ending.reason


def with_open_files(soft, hard=None):
    hard = hard or resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return partial(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))


GATHER = "ulimit -Sn; touch $SHOAL_WORKER.up; exec flock gate true"


@pytest.fixture
def gate(tmp_path):
    """A locked file that the workers of `GATHER` wait for until it is closed."""
    with (tmp_path / "gate").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def test_a_job_may_have_more_workers_than_the_soft_limit_on_open_files(tmp_path, gate):
    arguments = ["-n", 50, "--", "sh", "-c", GATHER]
    with shoal_running(*arguments, cwd=tmp_path, preexec_fn=with_open_files(40)) as run:
        wait_until(lambda: len(list(tmp_path.glob("*.up"))) == 50 or run.code is not None)
        gate.close()
        assert run.wait().code == 0, run
    assert [line.split()[-1] for line in run.stdout.splitlines()] == ["40"] * 50


def test_too_low_a_hard_limit_on_open_files_is_named_with_one_that_will_do(tmp_path, gate):
    arguments = ["-n", 50, "--", "sh", "-c", GATHER]
    with shoal_running(*arguments, cwd=tmp_path, preexec_fn=with_open_files(40, 40)) as run:
        assert run.wait().code != 0
    needed = int(run.stderr.partition("`ulimit -n` there to ")[2].split()[0])
    assert 50 < needed < 100
    for file in tmp_path.glob("*.up"):
        file.unlink()
    with shoal_running(*arguments, cwd=tmp_path, preexec_fn=with_open_files(needed, needed)) as run:
        wait_until(lambda: len(list(tmp_path.glob("*.up"))) == 50 or run.code is not None)
        gate.close()
        assert run.wait().code == 0, run


def patched_in_fork_servers(directory, code):
    """Return variables with which fork servers and supervisors run `code` first."""
    (directory / "sitecustomize.py").write_text(
        f"import sys\nif 'shoal.node.fork_server' in sys.orig_argv:\n    exec({dedent(code)!r})"
    )
    return {"PYTHONPATH": os.pathsep.join([str(directory), *sys.path])}


def test_a_failed_fork_names_the_limit_on_processes(tmp_path):
    # The limit itself does not bind root, and counts all of a user's processes.
    code = """
        import errno, os
        def fork():
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        os.fork = fork
    """
    run = shoal_run("-n", 3, "true", cwd=tmp_path, env=patched_in_fork_servers(tmp_path, code))
    assert run.code != 0
    assert "up to 6 there" in run.stderr
    assert "`ulimit -u`" in run.stderr


def test_a_worker_that_cannot_be_killed_is_given_up(tmp_path):
    code = """
        from shoal.node import processes, supervisor
        processes.signal_descendants = lambda *_, **__: True
        supervisor.KILL_TIMEOUT = 0.2
    """
    config = "[preemption]\ngrace = 0\n[nodes.a]\ncpus = 1"
    with cluster_up(tmp_path, config, env=patched_in_fork_servers(tmp_path, code)) as cluster:
        job = cluster.submit("exec sleep 600")
        (worker,) = cluster.await_running(job)
        fork_server = psutil.Process(worker.pid).parents()[1]
        cluster.client.cancel(job)
        assert cluster.wait(job).state == "cancelled"
        assert "could not be killed" in cluster.events(job, "worker_lost")[0].reason
        wait_until(lambda: not is_alive(worker.pid))  # the kernel ends it with its supervisor
        fork_server.kill()
