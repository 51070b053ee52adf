"""Tests of `shoal exec` on pipes: streams, exits, limits, and who gets in."""

import random
import signal
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, suppress

import httpx
import psutil
import pytest
import trustme
from support.cli import TIMEOUT, wait_until
from support.cluster import cluster_up, is_alive

import shoal
from shoal.client.execs import Exec
from shoal.client.websocket import WebSocketLink
from shoal.errors import Forbidden, InvalidArgument, NotFound, Unavailable
from shoal.protocol.execs import MAX_EXECS_PER_WORKER, WINDOW
from shoal.protocol.messages import ExecRequest

NODE = '[nodes.n]\ncpus = 4\nmemory = "4GiB"'


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    flags = ["--public-url", "https://lab.example/shoal"]
    with cluster_up(tmp_path_factory.mktemp("exec"), NODE, flags) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def job(cluster):
    job = cluster.submit("exec sleep 600", workers=2, cpus=0.1, env={"COLOUR": "red"})
    cluster.await_running(job, 2)
    return job


def started(cluster, script, **flags):
    job = cluster.submit(script, cpus=0.1, **flags)
    cluster.await_running(job)
    return job


def begin(client, job, *command):
    running = Exec(client._jobs.connect_exec(job), ExecRequest(command=command))
    assert running.start()
    return running


def spawn(cluster, job, script):
    """Start `shoal exec`, and return it with the pid that its script prints first."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = cluster.popen("exec", job, "--", "sh", "-c", script, **pipes)
    return process, int(process.stdout.readline())


def test_a_command_has_its_workers_environment_directory_and_umask(cluster, job):
    pid = cluster.running(job)[1].pid
    worker = psutil.Process(pid).environ()
    script = "echo $COLOUR $RANK $MASTER_PORT $EXTRA; umask; pwd"
    with open(f"/proc/{pid}/status") as status:
        umask = next(line.split()[1] for line in status if line.startswith("Umask"))
    done = cluster.client.exec(job, ["sh", "-c", script], worker=1, env={"EXTRA": "x"})
    expected = ["red", "1", worker["MASTER_PORT"], "x", umask, worker["OLDPWD"]]
    assert done.stdout.decode().split() == expected
    flags = ["--env", "COLOUR=blue", "--directory", "/usr"]
    assert cluster.ok("exec", job, *flags, "--", "sh", "-c", "echo $COLOUR $RANK; pwd").split() == [
        *("blue", "0", "/usr")
    ]


def test_streams_are_separate_and_exact_and_the_input_ends(cluster, job):
    data = random.Random(0).randbytes(12 * WINDOW + 1)
    command = [sys.executable, "-m", "shoal", "exec", job, "--", "sh", "-c"]
    script = "cat; printf 'e\\r\\n\\377' >&2; exit 3"
    done = subprocess.run(
        [*command, script], input=data, env=cluster.env, capture_output=True, timeout=TIMEOUT
    )
    assert (done.returncode, done.stderr, done.stdout == data) == (3, b"e\r\n\xff", True)
    assert cluster.client.exec(job, ["head", "-c", "5"], input=data).stdout == data[:5]


def test_a_signal_or_a_failure_to_start_comes_back(cluster, job):
    assert cluster.client.exec(job, ["sh", "-c", "kill -USR1 $$"]).returncode == -signal.SIGUSR1
    done = cluster.client.exec(job, ["no-such-program"])
    assert (done.returncode, b"command not found" in done.stderr) == (127, True)
    assert b"'/nowhere'" in cluster.client.exec(job, ["true"], directory="/nowhere").stderr


def test_what_a_command_leaves_behind_is_ended(cluster, job):
    done = cluster.client.exec(job, ["sh", "-c", "trap '' HUP; setsid sleep 600 & echo $!"])
    assert done.returncode == 0
    assert not is_alive(int(done.stdout))


def test_a_client_that_does_not_read_stops_only_its_own_command(cluster, job):
    process, pid = spawn(cluster, job, "echo $$; exec yes")
    with process:
        written = psutil.Process(pid).io_counters
        wait_until(lambda: written().write_chars >= WINDOW)
        assert cluster.client.exec(job, ["echo", "hi"]).stdout == b"hi\n"
        assert cluster.wait(cluster.submit("true")).state == "succeeded"
        assert written().write_chars < 3 * WINDOW
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: not is_alive(pid))
        process.communicate(timeout=TIMEOUT)
    assert process.returncode == 128 + signal.SIGTERM


def test_a_command_ends_with_its_client(cluster, job):
    process, pid = spawn(cluster, job, "trap '' HUP; echo $$; exec sleep 600")
    with process:
        process.kill()
    wait_until(lambda: not is_alive(pid))
    assert cluster.client.status(job).state == "running"


def test_a_command_ends_with_its_worker_and_gets_none_of_the_jobs_signals(cluster):
    job = started(cluster, "trap 'touch got' USR1; while :; do sleep 0.05; done")
    process, pid = spawn(cluster, job, "trap '' TERM HUP; echo $$; exec sleep 600")
    with process:
        cluster.client.signal(job, "USR1")
        wait_until((cluster.directory / "got").exists)
        assert is_alive(pid)
        cluster.client.cancel(job)
        assert b"ended with its worker: cancelled by" in process.communicate(timeout=TIMEOUT)[1]
    assert (process.returncode, is_alive(pid)) == (137, False)
    assert cluster.wait(job).state == "cancelled"
    with pytest.raises(InvalidArgument, match="is cancelled"):
        cluster.client.exec(job, ["true"])


def test_a_command_counts_towards_its_workers_memory_limit(cluster):
    job = started(cluster, "exec sleep 600", memory="64MiB")
    hog = "import time; kept = b'x' * (128 << 20); time.sleep(600)"
    done = cluster.client.exec(job, [sys.executable, "-c", hog])
    assert (done.returncode, b"over its limit of 64" in done.stderr) == (-9, True)


def test_only_the_owner_gets_in_and_others_see_no_arguments(cluster):
    ann, bob = cluster.client_of("ann"), cluster.client_of("bob")
    job = started(cluster, "exec sleep 600", client=ann)
    for other in (bob, cluster.client):
        with pytest.raises(Forbidden, match="only they may"):
            other.exec(job, ["true"])
    assert ann.exec(job, ["echo", "hunter2"]).stdout == b"hunter2\n"
    assert [event.worker for event in cluster.events(job, "exec_started")] == [0]
    assert "hunter2" not in repr(bob.events(job))
    with closing(begin(ann, job, "sleep", "600")) as running:
        cluster.client.revoke_tokens("ann")
        with pytest.raises(Unavailable, match="was lost"):
            list(running.output())


def test_a_dashboard_cookie_opens_no_websocket(cluster, job):
    form = {"token": cluster.token}
    answer = httpx.post(f"{cluster.address}/sign-in", data=form, trust_env=False)
    cookie = {"Cookie": answer.headers["Set-Cookie"].split(";")[0]}
    assert httpx.get(f"{cluster.address}/jobs", headers=cookie, trust_env=False).is_success
    for path in (f"/api/v1/jobs/{job}/exec", "/static/refresh.js"):
        with pytest.raises(Unavailable, match="answered 403"):
            WebSocketLink(cluster.address, path, cookie, None)


def test_an_arrays_element_takes_a_command_and_the_array_does_not(cluster):
    array = cluster.submit("exec sleep 600", array="3-4", cpus=0.1)
    cluster.await_running(f"{array}_4")
    assert cluster.client.exec(f"{array}_4", ["printenv", "SHOAL_ARRAY_INDEX"]).stdout == b"4\n"
    with pytest.raises(InvalidArgument, match="is an array"):
        cluster.client.exec(array, ["true"])


def test_wrong_requests_are_refused(cluster, job):
    with pytest.raises(NotFound, match="no running worker 2"):
        cluster.client.exec(job, ["true"], worker=2)
    with pytest.raises(NotFound, match="no job '999'"):
        cluster.client.exec(999, ["true"])
    with pytest.raises(InvalidArgument, match="no command"):
        cluster.client.exec(job, [])
    queued = cluster.submit("true", cpus=4)
    with pytest.raises(InvalidArgument, match="is queued"):
        cluster.client.exec(queued, ["true"])
    cluster.client.cancel(queued)


@pytest.mark.long
def test_a_worker_takes_a_limited_number_of_execs(cluster):
    job = started(cluster, "exec sleep 600")
    with ExitStack() as stack:
        for _ in range(MAX_EXECS_PER_WORKER):
            stack.enter_context(closing(begin(cluster.client, job, "cat")))
        with pytest.raises(Unavailable, match=f"has {MAX_EXECS_PER_WORKER} execs open"):
            cluster.client.exec(job, ["true"])

    def has_room():
        with suppress(Unavailable):
            return cluster.client.exec(job, ["true"]).returncode == 0

    wait_until(has_room)


def test_it_passes_a_proxy_with_tls_and_a_prefix(cluster, job, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    def copy(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def tunnel(connection, *_):
        behind = socket.create_connection(("127.0.0.1", int(cluster.address.split(":")[-1])))
        with behind, tls.wrap_socket(connection, server_side=True) as front:
            threading.Thread(target=copy, args=[behind, front], daemon=True).start()
            copy(front, behind)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), tunnel) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        address = f"https://127.0.0.1:{proxy.server_address[1]}/shoal"
        with shoal.Client(address, cluster.token, ca_file=str(tmp_path / "ca.pem")) as client:
            assert client.exec(job, ["wc", "-c"], input=bytes(10**6)).stdout == b"1000000\n"
        proxy.shutdown()
