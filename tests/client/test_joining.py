"""What `shoal join` says when it cannot join, and which certificates it trusts."""

import socket
import ssl

import pytest
import trustme
from support.cluster import Cluster, cluster_up

from shoal.client.joining import JoinClient
from shoal.errors import Forbidden
from shoal.protocol.joining import JoinToken, Machine, fingerprint

SECRET = "shoal_join_" + "a" * 43
NO_HEAD = "started with `shoal up --ray new`"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory, authority = tmp_path_factory.mktemp("cluster"), trustme.CA()
    issued, pem = authority.issue_cert("127.0.0.1"), directory / "head.pem"
    issued.private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(directory / "authority.pem")
    with cluster_up(directory, flags=["--cert", pem, "--key", pem]) as cluster:
        der = ssl.PEM_cert_to_DER_cert(issued.cert_chain_pems[0].bytes().decode())
        cluster.fingerprint = fingerprint(der)
        yield cluster


def test_a_certificate_is_trusted_by_its_fingerprint_or_its_authority_alone(cluster):
    authority, wrong = str(cluster.directory / "authority.pem"), "b" * 43
    for pinned, ca_file, expected in [
        (cluster.fingerprint, None, NO_HEAD),
        (wrong, authority, NO_HEAD),
        (wrong, None, "cannot trust"),
        ("", None, "cannot trust"),
    ]:
        client = JoinClient(cluster.address, JoinToken(SECRET, pinned), ca_file)
        with pytest.raises(Forbidden, match=expected):
            client.presence(Machine("n1", "key"))


def test_a_controller_without_its_own_head_invites_nobody(cluster):
    assert NO_HEAD in cluster.refused("nodes", "invite")


def test_a_line_that_cannot_work_gets_one_line_that_says_why(tmp_path):

    machine = Cluster(tmp_path)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for words, expected in [
            (["--token", SECRET], "cannot reach the controller"),
            (["--token", f"{SECRET}.{'b' * 43}"], "uses TLS"),
            (["--token", SECRET, "--label", "a b"], "is not a label"),
        ]:
            assert expected in machine.refused("join", address, *words)
