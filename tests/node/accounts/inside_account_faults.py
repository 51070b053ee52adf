"""run_as_user when parts die, accounts go, folders are cleaned and the setting changes."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.accounts import PLACE, UIDS
from support.cli import wait_until
from support.cluster import is_alive
from support.owners import NODES, RUN_AS_USER, User, shared_cluster

from shoal.node.files import NodeFiles
from shoal.node.logs import read_extent
from shoal.protocol.messages import LogPosition
from shoal.records.jobs import WorkerId

SCRATCH = 'mkdir -p "$SHOAL_SCRATCH/a/b"; chmod 500 "$SHOAL_SCRATCH/a"; echo $$ "$SHOAL_SCRATCH"'


@pytest.fixture(scope="module")
def cluster():
    with shared_cluster(RUN_AS_USER + "[nodes.n1]\ncpus = 4\n") as cluster:
        yield cluster


def test_a_job_that_kills_its_supervisor_leaves_nothing(cluster):
    script = f"{SCRATCH}; until [ -e now ]; do sleep 0.02; done; kill -9 $PPID; exec sleep 600"
    job = cluster.ana.submit(script, max_restarts=0)
    pid, scratch = wait_until(lambda: cluster.ana.client.logs(job)).split()
    (cluster.ana.home / "now").touch()
    assert "the process that watched it died" in cluster.ana.wait(job).reason
    wait_until(lambda: not is_alive(int(pid)) and not os.path.exists(scratch))


def test_a_job_ends_with_its_agent(cluster):
    with cluster.ana.running(SCRATCH) as (_, (pid, scratch)):
        os.kill(cluster.client.nodes()[0].pid, signal.SIGKILL)
        wait_until(lambda: not is_alive(int(pid)) and not os.path.exists(scratch))


def test_the_memory_limit_holds(cluster):
    hog = [sys.executable, "-c", "import time; kept = b'x' * (300 << 20); time.sleep(600)"]
    assert "memory" in cluster.ana.failure(hog, memory="100MiB")


def test_a_running_job_finds_a_restarted_controller(cluster):
    job = cluster.ana.submit("echo; exec sleep 600")
    cluster.await_running(job)
    cluster.restart()
    cluster.ana, cluster.bo = User(cluster, "ana"), User(cluster, "bo")
    wait_until(lambda: cluster.client.nodes()[0].state == "up")
    assert cluster.ana.client.exec(job, ["id", "-un"]).stdout == b"ana\n"
    cluster.client.cancel(job)


def test_the_node_refuses_an_account_that_went_while_its_job_waited(cluster):
    job = cluster.bo.submit("touch ran", hold=True)
    before = (passwd := Path("/etc/passwd")).read_text()
    passwd.write_text(before.replace("\nbo:", "\nother:"))
    try:
        cluster.ok("release", job)
        assert "'bo' has no Unix account" in cluster.bo.wait(job).reason
    finally:
        passwd.write_text(before)
    assert not (cluster.bo.home / "ran").exists()


def test_a_folder_of_workspaces_that_a_user_replaced_is_not_used(cluster):
    def folder():
        return Path(cluster.ana.output('echo "$SHOAL_SCRATCH"').strip()).parents[1]

    shutil.rmtree(first := folder())
    first.mkdir()
    os.chown(first, UIDS["bo"], UIDS["bo"])
    assert folder() != first
    assert not list(first.iterdir())


def test_deleting_a_job_removes_its_workspace_and_follows_no_link(cluster):
    (kept := PLACE / "kept").mkdir()
    (kept / "file").touch()
    script = f"ln -s {kept} link; mkfifo pipe; mkdir -p a/b; chmod 500 a; pwd"
    workspace = Path(cluster.ana.output(script, ship=kept).strip()).parent
    NodeFiles(cluster.home / "nodes/n1").delete_jobs(int(workspace.name), ())
    assert not workspace.exists()
    assert (kept / "file").exists()


def test_jobs_run_though_their_owner_cannot_read_shoals_python(cluster):
    ana, layers = cluster.ana, [PLACE / "upper", PLACE / "work"]
    for layer in layers:
        layer.mkdir(mode=0o700)  # the overlay's top takes this mode
    options = f"lowerdir={sys.base_prefix},upperdir={layers[0]},workdir={layers[1]}"
    subprocess.run(["mount", "-t", "overlay", "-o", options, "none", sys.base_prefix], check=True)
    try:
        (source := PLACE / "é").mkdir()
        (source / "é").write_text("sent")
        assert ana.output("cat é", ship=source, output="out", memory="1GiB") == "sent"
        with ana.running() as (job, _):
            assert ana.client.exec(job, ["cat"], input=b"in").stdout == b"in"
        assert ana.client.status(job).state == "cancelled"
        assert "folder that the job's account may not enter" in ana.failure([sys.executable])
    finally:
        subprocess.run(["umount", "--lazy", sys.base_prefix], check=True)
    assert "Traceback" not in (cluster.home / "nodes/n1/agent.log").read_text()


def test_a_log_says_whether_it_has_gaps(cluster):
    def has_gaps(script):
        job = cluster.ana.submit(script)
        assert cluster.ana.wait(job).state == "succeeded"
        position = LogPosition(WorkerId(job, 0, 0))
        return read_extent(NodeFiles(cluster.home / "nodes/n1"), position, 1, True)[0].has_gaps

    assert not has_gaps("seq 9999")
    before = (limits := Path("/etc/security/limits.conf")).read_text()
    limits.write_text(before + "ana - fsize 2\n")  # as a full disk would
    try:
        assert has_gaps("seq 9999")
    finally:
        limits.write_text(before)


def test_a_reload_turns_it_on_even_for_roots_job_that_waits():
    with shared_cluster(NODES) as cluster:
        assert cluster.ana.output("id -un") == "root\n"
        waiting = cluster.submit("true", hold=True)
        cluster.configure(RUN_AS_USER + NODES)
        cluster.client.reload()
        assert cluster.ana.output("id -un") == "ana\n"
        cluster.ok("release", waiting)
        assert "no job may run as root" in cluster.wait(waiting).reason


def test_an_agent_that_is_not_root_says_so():
    code = "from shoal.node.files import *; NodeFiles(Path('.')).make_workspace('1')"
    options = {"cwd": PLACE / "ana", "user": UIDS["ana"], "capture_output": True, "text": True}
    said = subprocess.run([sys.executable, "-c", code], **options).stderr
    assert f"agent runs as uid {UIDS['ana']} and not as root" in said
