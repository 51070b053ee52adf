"""Tests of access control: tokens, job owners, admins, malformed requests and TLS."""

import re
from collections import defaultdict

import httpx
import pytest
import trustme
from support.cluster import Cluster, cluster_up

import shoal
from shoal.controller.web.app import make_app
from shoal.errors import Forbidden

CONFIG = """
    admins = ["boss"]
    [groups]
    ops = ["olga"]
    [queues.default]
    capacity = 50
    [queues.private]
    capacity = 50
    users = ["ana"]
    admins = ["lead"]
    groups = ["ops"]
    [nodes.n]
    cpus = 8
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_up(tmp_path_factory.mktemp("cluster"), CONFIG) as cluster:
        yield cluster


def api_routes():
    paths = make_app(None).openapi()["paths"]
    return [(method, path) for path in paths if path.startswith("/api") for method in paths[path]]


@pytest.mark.parametrize("header", [None, "Bearer wrong", "Bearer", "Basic YTpi", b"Bearer \xff"])
def test_no_route_answers_without_a_valid_token(cluster, header):
    job = cluster.submit("true")
    assert len(api_routes()) > 10
    with httpx.Client(headers={"Authorization": header} if header else {}, trust_env=False) as http:
        for method, path in api_routes():
            filled = path.format_map(defaultdict(lambda: "0", job=job))
            answer = http.request(method, cluster.address + filled)
            assert answer.status_code == 401, (method, path)
            remedy = "shoal nodes invite" if path.startswith("/api/v1/join") else "SHOAL_TOKEN"
            assert remedy in answer.json()["error"]


def test_a_token_names_its_user_and_is_kept_nowhere_and_can_be_revoked(cluster):
    token = cluster.ok("tokens", "add", "bo").strip()
    as_bo = {"SHOAL_ADDRESS": cluster.address, "SHOAL_TOKEN": token}
    job = cluster.ok("submit", "--", "env", env=as_bo).strip()
    assert cluster.wait(job).user == "bo"
    assert "SHOAL_JOB_ID" in cluster.client.logs(job)
    for file in cluster.home.rglob("*"):
        assert not file.is_file() or token.encode() not in file.read_bytes(), file
    assert "bo" in cluster.ok("tokens", "list")
    cluster.ok("tokens", "revoke", "bo")
    assert "revoked" in cluster.refused("jobs", env=as_bo)
    assert "a token is needed" in cluster.refused("jobs", env={"SHOAL_ADDRESS": cluster.address})
    assert "has no token" in cluster.refused("tokens", "revoke", "bo")


def test_only_its_owner_and_admins_may_cancel_or_read_a_job(cluster):
    ana, eve = cluster.client_of("ana"), cluster.client_of("eve")
    job = cluster.wait(cluster.submit("echo secret; exit 1", client=ana, queue="private")).id
    for intrusion in eve.cancel, eve.logs:
        with pytest.raises(Forbidden, match=f"job {job} is ana's"):
            intrusion(job)
    assert "secret" not in repr([eve.status(job), eve.jobs(), eve.events(job), eve.why(job)])
    for allowed in ana, cluster.client_of("boss"), cluster.client_of("lead"):
        assert allowed.logs(job) == allowed.status(job).failure.output == "secret\n"
        allowed.cancel(job)


def test_a_queue_takes_jobs_only_from_those_it_lists(cluster):
    cluster.submit("true", client=cluster.client_of("olga"), queue="private")
    with pytest.raises(Forbidden, match=r"eve.*private"):
        cluster.submit("true", client=cluster.client_of("eve"), queue="private")


def test_only_admins_change_the_cluster(cluster):
    eve = cluster.client_of("eve")
    changes = [
        (eve.label, "n", "x"),
        (eve.drain, "n"),
        (eve.resume, "n"),
        (eve.reload,),
        (eve.add_token, "eve"),
        (eve.revoke_tokens, "eve"),
        (eve.users,),
    ]
    for change, *arguments in changes:
        with pytest.raises(Forbidden, match="only an admin"):
            change(*arguments)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xff",
        b"[" * 100_000,
        b'{"command": []}',
        b'{"command": ["true"], "resources": [0, 0, 0]}',
        b'{"command": ["true"], "time_limit": NaN}',
        b" " * (33 << 20),
    ],
    ids=["empty", "no text", "deep", "no command", "no CPU", "NaN", "huge"],
)
def test_a_malformed_submission_is_refused_with_a_reason(cluster, body):
    headers = {"Authorization": f"Bearer {cluster.token}"}
    url = f"{cluster.address}/api/v1/jobs"
    answer = httpx.post(url, content=body, headers=headers, trust_env=False)
    assert answer.status_code == 400
    assert re.search("body (cannot be used|is larger than 32 MiB)", answer.json()["error"])


def test_tls(tmp_path, up):
    authority = trustme.CA()
    issued = authority.issue_cert("localhost")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    cluster = up(flags=["--cert", "cert.pem", "--key", "key.pem"])
    assert cluster.ok("run", "--", "echo", "hi") == "hi\n"

    def nodes(address, ca_file=tmp_path / "ca.pem"):
        return shoal.Client(address, cluster.token, ca_file=ca_file).nodes()

    by_name = cluster.address.replace("127.0.0.1", "localhost")
    assert nodes(by_name)[0].state == "up"
    with pytest.raises(shoal.ShoalError, match="SHOAL_CA_FILE"):
        nodes(by_name, ca_file=None)
    with pytest.raises(shoal.ShoalError, match="mismatch"):
        nodes(cluster.address)
    with pytest.raises(shoal.ShoalError, match="may expect https"):
        nodes(by_name.replace("https", "http"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "0.0.0.0"], "--insecure"),
        (["--cert", "cert.pem"], "both --cert and --key"),
        (["--cert", "cert.pem", "--key", "key.pem"], "cannot use --cert"),
        (["--config", "none.toml"], "none.toml"),
    ],
)
def test_a_controller_that_would_be_unsafe_or_wrong_does_not_start(tmp_path, flags, words):
    assert words in Cluster(tmp_path).refused("up", "--port", 0, *flags)
