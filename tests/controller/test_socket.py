"""`shoal up --socket`, called by real processes of accounts that only the controller knows."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import pytest
from support.cluster import Cluster, cluster_up

import shoal
from shoal.client.transport import connect_unix
from shoal.controller.web.unix_socket import listen_at
from shoal.errors import ShoalError

ANA, BO, CY, NAMELESS = 61001, 61002, 61003, 61009
PASSWD = "root:x:0:0::/root:/bin/sh\n" + "".join(
    f"{name}:x:{uid}:{uid}::/:/bin/sh\n" for name, uid in {"ana": ANA, "bo": BO, "cy": CY}.items()
)
CONFIG = """
admins = ["cy"]

[groups]
vision = []

[queues.default]
capacity = 50

[queues.vision]
capacity = 50
groups = ["vision"]
"""
# The modules are loaded first, since the account may be unable to read this Python.
AS_ACCOUNT = """
import encodings.idna, os, sys
import shoal.client.websocket, shoal.submit.options
from shoal.client import Client
client = Client()
client.nodes()
client.close()
client = Client()
os.setgroups([]); os.setgid(int(sys.argv[1])); os.setuid(int(sys.argv[1]))
try:
    print(eval(sys.argv[2]))
except shoal.ShoalError as error:
    print(type(error).__name__, error)
"""


class WithAccounts(Cluster):
    """A cluster whose controller has a mount namespace with its own passwd and group files."""

    def launch(self):
        (self.directory / "passwd").write_text(PASSWD)
        (self.directory / "group").write_text("root:x:0:\nvision:x:61100:ana\n")
        mounts = 'mount --bind passwd /etc/passwd && mount --bind group /etc/group && exec "$@"'
        up = [sys.executable, "-m", "shoal", "up", "--port", "0", *self.flags]
        self._log = self.directory / "up.log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                ["unshare", "--mount", "sh", "-c", mounts, "sh", *up],
                cwd=self.directory,
                env=self.env,
                stdout=log,
                stderr=log,
            )

    def as_account(self, uid, expression):
        """Return what an expression over `client` prints in a process of that account."""
        command = [sys.executable, "-c", AS_ACCOUNT, str(uid), expression]
        env = self.env | {"SHOAL_ADDRESS": self.unix, "USER": "root", "LOGNAME": "root"}
        done = subprocess.run(command, env=env, cwd="/", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()


@pytest.fixture
def short_directory():
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        yield Path(directory)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if os.geteuid() or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("accounts of the test's own need root and a mount namespace")
    with tempfile.TemporaryDirectory(dir="/tmp") as public:
        os.chmod(public, 0o755)
        path = Path(public, "api.sock")
        cluster = WithAccounts(tmp_path_factory.mktemp("up"), CONFIG, ["--socket", path])
        cluster.path, cluster.unix = path, f"unix:{path}"
        try:
            cluster.start()
            yield cluster
            assert "Traceback" not in cluster.log, cluster.log
        finally:
            cluster.close()


def request(address, method, path, headers=None, body=None):
    if address.startswith("unix:"):
        connection = HTTPConnection("localhost")
        connection.sock = connect_unix(address)
    else:
        connection = HTTPConnection(urlsplit(address).netloc)
    try:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.headers, response.read().decode()
    finally:
        connection.close()


def test_a_caller_is_its_account_whatever_its_variables_say(cluster):
    job = cluster.as_account(ANA, "client.submit(['echo', 'private'])")
    assert cluster.wait(job).user == "ana"
    assert cluster.as_account(ANA, f"client.logs({job})") == "private"
    assert cluster.as_account(BO, f"client.logs({job})").startswith("Forbidden")


def test_only_the_controllers_account_and_the_configs_admins_are_admins(cluster):
    assert "ana is not one" in cluster.as_account(ANA, "client.add_token('ana')")
    assert cluster.as_account(CY, "client.add_token('dee')").startswith("shoal_")
    with shoal.Client(cluster.unix) as own:
        assert "dee" in [user.name for user in own.users()]


def test_the_admin_is_warned_that_without_run_as_user_callers_share_one_account(cluster):
    assert "every account that can reach the socket can run jobs as" in cluster.log


def test_a_uid_without_an_account_is_told_so(cluster):
    assert f"your uid, {NAMELESS}, has no account" in cluster.as_account(NAMELESS, "client.nodes()")


def test_unix_groups_open_a_queue(cluster):
    submit = "client.submit(['true'], queue='vision')"
    assert cluster.wait(cluster.as_account(ANA, submit)).state == "succeeded"
    assert "vision" in cluster.as_account(BO, submit)


def test_a_token_on_the_socket_says_who_calls(cluster):
    with shoal.Client(cluster.unix, cluster.client.add_token("eve")) as eve:
        assert cluster.wait(eve.submit(["true"])).user == "eve"
    with (
        shoal.Client(cluster.unix, "shoal_wrong") as wrong,
        pytest.raises(ShoalError, match="wrong"),
    ):
        wrong.nodes()


def test_the_port_and_browsers_still_need_a_token(cluster):
    claims = {"peer_uid": "0", "X-Forwarded-User": "root", "X-Forwarded-For": cluster.unix}
    assert request(cluster.address, "GET", "/api/v1/nodes", claims)[0] == 401
    assert request(cluster.unix, "GET", "/api/v1/nodes")[0] == 200
    for header in ({"Origin": "http://localhost"}, {"Sec-Fetch-Site": "cross-site"}):
        assert request(cluster.unix, "GET", "/api/v1/nodes", header)[0] == 401


def test_an_exec_goes_through_the_socket(cluster):
    job = cluster.submit("sleep 600")
    cluster.await_running(job)
    env = {"SHOAL_ADDRESS": f"unix://{cluster.path}", "SHOAL_HOME": "/nowhere"}
    assert cluster.ok("exec", job, "--", "echo", "inside", env=env) == "inside\n"
    cluster.ok("cancel", job, env=env)


def test_the_batch_job_of_a_user_without_tokens_runs_its_steps(cluster):
    with shoal.Client(cluster.address, cluster.client.add_token("bo")) as bo:
        env = {"SHOAL_ADDRESS": cluster.unix, "SHOAL_TOKEN": cluster.client.add_token("bo")}
        commands = cluster.directory / "bin"
        cluster.ok("slurm", "install", commands)
        script = f"{commands}/srun echo step"
        flags = ["--parsable", "--hold", "-o", "batch.out", "--wrap", script]
        sbatch = [commands / "sbatch", *flags]
        job = int(subprocess.check_output(sbatch, cwd=cluster.directory, env=cluster.env | env))
        assert bo.status(job).user == "bo"
    cluster.client.revoke_tokens("bo")
    cluster.as_account(BO, f"client.release({job})")
    assert cluster.wait(job).state == "succeeded"
    assert (cluster.directory / "batch.out").read_text() == "step\n"


def test_a_code_signs_in_to_the_dashboard_once_and_opens_no_api(cluster):
    ask = "client._call('POST', '/sign-in-codes', dict)['code']"
    code = cluster.as_account(ANA, ask)
    bearer = {"Authorization": f"Bearer {code}"}
    assert request(cluster.address, "GET", "/api/v1/nodes", bearer)[0] == 401
    form = urlencode({"token": code})
    _, headers, _ = request(cluster.address, "POST", "/sign-in", body=form)
    cookie = {"Cookie": headers["Set-Cookie"].partition(";")[0]}
    status, _, page = request(cluster.address, "GET", "/", cookie)
    assert (status, "ana" in page) == (200, True)
    assert request(cluster.address, "POST", "/sign-in", body=form)[0] == 401


def test_the_dashboard_command_prints_a_code_only_to_a_user_of_the_socket(cluster):
    done = cluster.shoal("dashboard", env={"SHOAL_ADDRESS": cluster.unix})
    assert cluster.address in done.stderr
    form = urlencode({"token": done.stdout})
    assert request(cluster.address, "POST", "/sign-in", body=form)[0] == 303
    assert "you have a token" in cluster.refused("dashboard")


def test_a_directory_keeps_accounts_out(cluster):
    cluster.path.parent.chmod(0o700)
    try:
        assert "enter its directory" in cluster.as_account(ANA, "client.nodes()")
    finally:
        cluster.path.parent.chmod(0o755)


def test_the_socket_needs_no_tls_and_is_back_after_a_kill_and_gone_after_a_stop(
    tmp_path, short_directory
):
    pem, path = tmp_path / "both.pem", short_directory / "s"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=head -keyout - -out -"
    pem.write_bytes(subprocess.run(make.split(), check=True, capture_output=True).stdout)
    flags = ["--socket", path, "--cert", pem, "--key", pem]
    with cluster_up(tmp_path, flags=flags) as cluster:
        assert "other users cannot reach" in cluster.log
        cluster.restart()
        assert json.loads(request(f"unix:{path}", "GET", "/api/v1/nodes")[2])
        assert cluster.stop() == 0
        assert not path.exists()
        refusal = cluster.refused("nodes", env={"SHOAL_ADDRESS": f"unix:{path}"})
        assert "`shoal up --socket` is running" in refusal


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("file", "is not a socket"),
        ("link", "is not a socket"),
        ("busy", "is in use"),
        ("missing/s", "No such file"),
        ("x" * 108, "too long"),
    ],
)
def test_a_path_that_cannot_be_used_is_left_as_it_is(short_directory, name, complaint):
    (short_directory / "file").write_text("kept")
    (short_directory / "link").symlink_to("nothing")
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(short_directory / "busy"))
        other.listen()
        with pytest.raises(ShoalError, match=complaint), listen_at(short_directory / name):
            pass
    assert sorted(os.listdir(short_directory)) == ["busy", "file", "link"]
    assert (short_directory / "file").read_text() == "kept"
