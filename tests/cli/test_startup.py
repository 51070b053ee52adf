"""The commands that scripts call in loops load no slow library, and no other command's module."""

import re
import subprocess
import sys

import pytest
from support.cluster import cluster_up

SLOW = re.compile(
    r"(asyncio|fastapi|httpx|jinja2|numpy|pathspec|psutil|pydantic|rich|sqlite3|tarfile|torch|typer"
    r"|shoal\.(collective|config|controller|engines|node|scheduler|simulate|training)"
    r"|shoal\.cli\.commands\.(federated|run|simulate))(\.|$)"
)
VERBOSE = {"PYTHONVERBOSE": "1"}  # logs every import


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_up(tmp_path_factory.mktemp("startup")) as cluster:
        yield cluster


def slow_imports(done):
    assert done.returncode == 0, done
    loaded = re.findall(r"(?m)^import '(\S+)'", done.stderr)
    assert "shoal.client.transport" in loaded
    return list(filter(SLOW.match, loaded))


def test_the_everyday_commands(cluster):
    job = cluster.submit("exec sleep 600")
    cluster.await_running(job)
    on_a_job = [f"{command} {job}" for command in ("status", "why", "events", "logs")]
    ending = [f"signal {job} CONT", f"cancel {job}"]
    for line in ["submit --cpus 0.1 true", "jobs", "queues", "nodes", *on_a_job, *ending]:
        assert slow_imports(cluster.shoal(*line.split(), env=VERBOSE)) == [], line


def test_the_python_client(cluster):
    command = [sys.executable, "-c", "import shoal; shoal.Client().jobs()"]
    done = subprocess.run(command, env=cluster.env | VERBOSE, capture_output=True, text=True)
    assert slow_imports(done) == []
