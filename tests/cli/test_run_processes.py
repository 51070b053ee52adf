"""No process or file outlives a job, however it ends and whichever of shoal's processes dies."""

import signal
from contextlib import contextmanager, suppress

import psutil
import pytest
from support.cli import shoal_run, shoal_running, wait_until

# Later attempts end at once. The first starts a child, and an orphan in a session of its own.
SPAWN_DESCENDANTS = """
[ "$SHOAL_RESTARTS" = 0 ] || exit 0
sleep 600 &
(setsid sh -c 'touch up-$SHOAL_WORKER; exec sleep 600' &)
while [ ! -e go ]; do sleep 0.05; done
"""


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class JobProcesses:
    """The processes under `shoal run`, with one worker's supervisor, fork server and agent."""

    def __init__(self, run):
        self.run = run
        self.descendants = psutil.Process(run.process.pid).children(recursive=True)
        self.worker = psutil.Process(run.of_type("worker_started")[0]["pid"])
        self.supervisor, self.fork_server, self.agent = self.worker.parents()[:3]
        assert self.agent.ppid() == run.process.pid

    def survivors(self):
        return [process for process in self.descendants if is_alive(process)]


@contextmanager
def running_job(tmp_path, prelude=""):
    """Run two workers that start descendants, and check that they leave no process or directory."""
    temp = tmp_path / "temp"
    temp.mkdir()
    command = "-n", 2, "--", "sh", "-c", prelude + SPAWN_DESCENDANTS
    with shoal_running(*command, cwd=tmp_path, env={"TMPDIR": temp}) as run:
        wait_until(lambda: len(list(tmp_path.glob("up-*"))) == run.count("worker_started") == 2)
        job = JobProcesses(run)
        try:
            assert len(job.descendants) >= 10
            assert any(temp.iterdir())
            yield job
            wait_until(lambda: not job.survivors(), timeout=30)
            assert not list(temp.iterdir())
        finally:
            for process in job.survivors():
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def test_ctrl_c_ends_every_process_before_the_command_returns(tmp_path):
    with running_job(tmp_path) as job:
        job.run.press_ctrl_c()
        assert job.run.wait().code == 130
        assert not job.survivors()
    assert (job.run.count("worker_stopped"), job.run.count("job_cancelled")) == (2, 1)
    assert job.run.stderr.splitlines()[-1].startswith("shoal: job 1 was cancelled")


def test_a_second_ctrl_c_kills_workers_that_will_not_exit(tmp_path):
    with running_job(tmp_path, prelude="trap 'touch asked-$SHOAL_WORKER' TERM") as job:
        job.run.press_ctrl_c()
        wait_until(lambda: len(list(tmp_path.glob("asked-*"))) == 2)
        job.run.press_ctrl_c()
        assert job.run.wait().code == 130
    assert [event["signal"] for event in job.run.of_type("worker_stopped")] == [9, 9]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_to_shoal_run_ends_every_process(tmp_path, number, code):
    with running_job(tmp_path) as job:
        job.run.process.send_signal(number)
        assert job.run.wait().code == code


def test_success_ends_what_the_workers_left_running(tmp_path):
    with running_job(tmp_path) as job:
        (tmp_path / "go").touch()
        assert job.run.wait().code == 0
        assert not job.survivors()


@pytest.mark.parametrize("victims", [["agent"], ["agent", "supervisor"]], ids="+".join)
def test_a_killed_agent_takes_its_workers_along_and_the_job_runs_again(tmp_path, victims):
    with running_job(tmp_path) as job:
        job.agent.suspend()
        for victim in reversed(victims):
            getattr(job, victim).kill()
        assert job.run.wait().code == 0, job.run
    assert (job.run.count("worker_lost"), job.run.count("job_requeued")) == (2, 1)
    assert all(line.startswith("shoal: ") for line in job.run.stderr.splitlines())


def test_a_killed_fork_server_does_not_disturb_the_job(tmp_path):
    with running_job(tmp_path) as job:
        job.fork_server.kill()
        wait_until(lambda: not is_alive(job.fork_server))
        (tmp_path / "go").touch()
        assert job.run.wait().code == 0, job.run
    assert job.run.count("worker_started") == 2


@pytest.mark.parametrize("victims", [["supervisor"], ["fork_server", "supervisor"]], ids="+".join)
def test_a_killed_supervisor_fails_its_worker(tmp_path, victims):
    with running_job(tmp_path) as job:
        for victim in victims:
            getattr(job, victim).kill()
        assert job.run.wait().code == 137, job.run
    assert "the process that watched it died" in job.run.stderr


def test_a_worker_dies_even_if_all_of_shoal_is_killed_at_once(tmp_path):
    with shoal_running("--", "sleep", 600, cwd=tmp_path, env={"TMPDIR": tmp_path}) as run:
        wait_until(lambda: run.count("worker_started"))
        job = JobProcesses(run)
        shoal = [psutil.Process(run.process.pid), job.agent, job.fork_server, job.supervisor]
        for process in shoal:
            process.suspend()
        for process in shoal:
            process.kill()
        wait_until(lambda: not job.survivors(), timeout=30)


def test_a_new_fork_server_starts_the_next_attempt(tmp_path, script):
    worker = script("""
        import psutil
        if attempt == 0:
            fork_server = psutil.Process().parent().parent()
            fork_server.kill()
            sys.exit(1)
    """)
    run = shoal_run("--max-restarts", 1, *worker, cwd=tmp_path)
    assert (run.code, run.count("worker_started")) == (0, 2), run
