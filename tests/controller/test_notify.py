"""The `[notify]` command, on a real cluster."""

import json

import pytest
from support.cli import wait_until
from support.cluster import is_alive

from shoal.config import load_config
from shoal.controller.api.notifier import MAX_RUNNING
from shoal.errors import ConfigError

RECORDS = 'cat > draft-$$; { echo "$0 $*"; env; } >> seen; cat draft-$$ >> heard'
HANGS = "sleep 600 & echo $! >> pids; wait"


def config(script, timeout="10m"):
    command = json.dumps(["sh", "-c", script])
    return f'[nodes.n]\ncpus = 4\n[notify]\ncommand = {command}\ntimeout = "{timeout}"'


def lines(cluster, name, count):
    path = cluster.directory / name
    wait_until(lambda: path.exists() and path.read_text().count("\n") >= count)
    return path.read_text().splitlines()


def test_each_job_that_ends_is_heard_of_once_and_only_on_stdin(up):
    cluster = up(config(RECORDS))
    name = "$(touch injected) s3cr3t"
    expected = {
        cluster.submit("true", name=name, env={"KEY": "s3cr3t"}): "succeeded",
        cluster.submit("echo s3cr3t; exit 3"): "failed",
        cluster.submit("true", array="0-4"): "succeeded",
    }
    cluster.client.cancel(cancelled := cluster.submit("sleep 600"))
    expected[cancelled] = "cancelled"
    lines(cluster, "heard", 4)

    late = cluster.submit("until [ -e go ]; do sleep 0.02; done")
    (worker,) = cluster.await_running(late)
    cluster.kill()
    (cluster.directory / "go").touch()
    wait_until(lambda: not is_alive(worker.pid))
    cluster.start()
    expected[late] = "succeeded"

    heard = list(map(json.loads, lines(cluster, "heard", 5)))
    assert sorted((status["id"], status["state"]) for status in heard) == sorted(expected.items())
    assert cluster.json("status", "1") in heard
    assert "s3cr3t" not in (cluster.directory / "seen").read_text()
    assert not (cluster.directory / "injected").exists()


def test_a_command_that_hangs_or_fails_delays_nothing_and_is_logged(up):
    def run_job():
        job = cluster.submit("true")
        assert cluster.wait(job).state == "succeeded"
        return job

    def reload(text):
        cluster.configure(text)
        cluster.client.reload()

    cluster = up(config("echo no such channel >&2; exit 3"))
    job = run_job()
    wait_until(lambda: f"for job {job} exited with code 3: 'no such channel'" in cluster.log)

    reload('[nodes.n]\ncpus = 4\n[notify]\ncommand = ["./absent"]')
    job = run_job()
    wait_until(lambda: f"for job {job} could not start" in cluster.log)

    reload(config(HANGS, timeout="1s"))
    job = run_job()
    wait_until(lambda: f"for job {job} was killed after 1s" in cluster.log)

    reload(config(HANGS))
    jobs = [run_job() for _ in range(MAX_RUNNING + 2)]
    lines(cluster, "pids", 1 + MAX_RUNNING)
    assert cluster.stop() == 0
    assert f"given up for 6 jobs: {', '.join(jobs)}" in cluster.log
    pids = lines(cluster, "pids", 0)
    assert len(pids) == 1 + MAX_RUNNING
    wait_until(lambda: not any(is_alive(int(pid)) for pid in pids))


@pytest.mark.parametrize(
    "line",
    ['command = "mail me"', "command = []", 'command = ["a", 1]', 'timeout = "1m"', "comand = []"],
)
def test_a_bad_table_is_refused(tmp_path, line):
    (tmp_path / "cluster.toml").write_text(f"[notify]\n{line}")
    with pytest.raises(ConfigError, match=r"notify.*command"):
        load_config(tmp_path / "cluster.toml")
