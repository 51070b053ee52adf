"""run_as_user together with `--ray new`, a machine that joins, `--socket` and measured use."""

import json
import os
import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
from support.accounts import PLACE, UIDS
from support.cli import TIMEOUT, wait_until
from support.joining import Joiner, ray_processes
from support.owners import RUN_AS_USER, shared_cluster

from benchmarks.support import loopback
from shoal.engines.ray.managed.process import DAEMON, RayNode

SOCKET = PLACE / "api.sock"


@pytest.fixture(scope="module")
def cluster():
    loopback.require_confinement()
    with shared_cluster(RUN_AS_USER, ["--ray", "new", "--socket", SOCKET]) as cluster:
        cluster.line = cluster.ok("nodes", "invite")
        cluster.machine = Joiner(cluster, cluster.line, "--label", "joined")
        try:
            cluster.machine.joined()
            yield cluster
        finally:
            cluster.machine.stop()
            cluster.stop()


def shoal_as(name, *words):
    """Run a command in a process of that account, which has no token."""
    variables = {"PATH": os.defpath, "HOME": str(PLACE / name), "SHOAL_ADDRESS": f"unix:{SOCKET}"}
    return subprocess.run(
        [sys.executable, "-m", "shoal", *words],
        user=UIDS[name],
        group=UIDS[name],
        extra_groups=[],
        cwd=PLACE / name,
        env=variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )


@pytest.mark.parametrize("where", [{}, {"node_label": "joined"}], ids=["head", "joined"])
def test_no_job_finds_rays_token_the_invitation_or_the_clusters_secret(cluster, where):
    token = (cluster.home / "ray" / "token").read_text()
    with closing(sqlite3.connect(cluster.home / "shoal.db")) as database:
        secret = dict(database.execute("SELECT * FROM settings"))["secret"]
    places = {str(cluster.home), *map(str, PLACE.glob("shoal*"))}
    places |= {p.cmdline()[-1] for p in ray_processes() if DAEMON in p.cmdline()}
    # The job prints all that it can read, since a secret in its command would itself be found.
    everything = (
        f"env; cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ; "
        f"find {shlex.join(places)} -type f -readable -exec cat {{}} +; "
        f"find {shlex.join(places)} -type s -writable -printf 'open socket %p'; id -un"
    )
    found = cluster.ana.output(f"({everything}) 2>/dev/null | tr -c '[:print:]' ' '", **where)
    assert found.split()[-1] == "ana"
    assert "gcs_server" in found
    assert f"open socket {PLACE}" not in found
    for hidden in (token, secret, cluster.token, shlex.split(cluster.line)[-1], "only-for-root"):
        assert hidden not in found


def test_no_agent_imports_from_the_directory_in_which_the_controller_was_started(cluster):
    look = """
import sys, ray
ray.init(sys.argv[1], _node_ip_address="127.0.0.1", log_to_driver=False)
(agent, *_) = ray.util.list_named_actors(all_namespaces=True)
print(ray.get(ray.get_actor(**agent).__ray_call__.remote(lambda _: __import__("sys").path)))
"""
    record = json.loads((cluster.home / "ray" / "head.json").read_text())
    directory = RayNode.find(record["directory"], record["pid"]).directory
    command = [sys.executable, "-c", look, f"127.0.0.1:{directory.port.read_text()}"]
    path = subprocess.check_output(
        command, env=directory.environment(), cwd="/", text=True, timeout=TIMEOUT
    )
    assert "site-packages" in path
    assert repr(str(cluster.directory)) not in path


def test_users_of_the_socket_run_as_themselves_and_are_measured(cluster):
    work = "import os, time\nheld = b'x' * (64 << 20)\nwhile time.process_time() < 1.5: pass\n"
    command = [sys.executable, "-c", f"{work}print(os.getuid())"]
    job = shoal_as("ana", "submit", "--node-label", "joined", "--", *command).stdout.strip()
    assert cluster.wait(job).state == "succeeded"
    assert shoal_as("ana", "logs", job).stdout.strip() == str(UIDS["ana"])
    usage = json.loads(shoal_as("ana", "status", job, "--json").stdout)["usage"]
    assert usage["cpu_seconds"] >= 1.4
    assert usage["peak_memory_bytes"] >= 60 << 20
    for words in (["logs", job], ["nodes", "invite"], ["tokens", "add", "ana"]):
        refused = shoal_as("bo", *words)
        assert (refused.returncode != 0, refused.stdout) == (True, "")
        assert "an admin may" in refused.stderr
    assert "warning" not in cluster.log


def test_a_job_that_calls_the_socket_is_its_owner_and_no_admin(cluster):
    invite = [sys.executable, "-m", "shoal", "nodes", "invite"]
    job = cluster.bo.submit(invite, env={"SHOAL_ADDRESS": f"unix:{SOCKET}"}, max_restarts=0)
    assert cluster.wait(job).state == "failed"
    assert "only an admin may invite a machine, and bo is not one" in cluster.bo.client.logs(job)


def test_another_accounts_process_is_never_taken_for_the_head():
    for user, is_found in ((0, True), (UIDS["bo"], False)):
        command = ["sh", "-c", "read _", DAEMON, "/nowhere"]
        with subprocess.Popen(command, user=user, stdin=subprocess.PIPE) as process:
            wait_until(psutil.Process(process.pid).cmdline)
            assert (RayNode.find("/nowhere", process.pid) is not None) == is_found


def test_an_invitation_that_a_wrapper_keeps_in_its_command_line_is_warned_of(cluster):
    assert "warning" not in cluster.machine.log
    line = cluster.ok("nodes", "invite")
    cluster.ok("nodes", "revoke", shlex.split(line)[-1])
    wrapped = Joiner(cluster, line, there=["timeout", str(TIMEOUT)])
    wrapped.process.wait(TIMEOUT)
    assert "can read the invitation in the command line of timeout" in wrapped.log
