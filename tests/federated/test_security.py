"""The federated server's mutual TLS, ties of ranks to certificates, and generated keys."""

import ssl
import stat
from datetime import UTC, datetime

import pytest
import trustme
from federated.callers import Caller, assert_fail, bundle, floats, tls_of, waiting_ranks
from support.cli import wait_until

from shoal.errors import InvalidArgument
from shoal.federated import FederatedServer, certificates, wire
from shoal.federated.certificates import write_bundles


@pytest.fixture(scope="module")
def certs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("certs")
    write_bundles(directory, 2, ["LocalHost.", "127.0.0.1", "[::1]"], days=1)
    return directory


@pytest.fixture(scope="module")
def server(certs):
    with FederatedServer(2, **tls_of(certs / "server")) as server:
        yield server


def foreign(directory, ca, *identities, name=None):
    """Write a certificate, key and CA file from a CA that puts no rank in its certificates."""
    directory.mkdir()
    files, leaf = bundle(directory), ca.issue_cert(*identities, common_name=name)
    ca.cert_pem.write_to_path(files["ca"])
    leaf.cert_chain_pems[0].write_to_path(files["cert"])
    leaf.private_key_pem.write_to_path(files["key"])
    return directory


def test_a_certificate_serves_only_for_its_own_rank(certs, server):
    with (
        Caller(server.address, **bundle(certs / "party-0")) as zero,
        Caller(f"localhost:{server.port}", **bundle(certs / "party-1")) as one,
    ):
        waiting = zero.add(0, 0, 1)
        wait_until(lambda: waiting_ranks(server))
        assert_fail([zero.add(0, 1, 100)], "PERMISSION_DENIED", "'party-0' may not claim rank 1")
        assert_fail([one.add(0, 0, 100)], "PERMISSION_DENIED", "it is for rank 1")
        assert [floats(call) for call in [one.add(0, 1, 2), waiting]] == [[3], [3]]


@pytest.mark.parametrize("who", ["plain text", "no certificate", "another CA's", "the server's"])
def test_strangers_do_not_get_in(certs, server, tmp_path, who):
    write_bundles(tmp_path, 1, ["localhost"], days=1)
    files = {
        "plain text": {},
        "no certificate": {"ca": certs / "server/ca.pem"},
        "another CA's": bundle(tmp_path / "party-0") | {"ca": certs / "server/ca.pem"},
        "the server's": bundle(certs / "server"),
    }[who]
    with Caller(server.address, **files) as stranger:
        assert_fail([stranger.add(0, 0)], "UNAVAILABLE")
    assert not waiting_ranks(server)


def test_ranks_tied_by_name_with_a_ca_of_ones_own(tmp_path):
    ca = trustme.CA()
    files = tls_of(foreign(tmp_path / "server", ca, "127.0.0.1"))
    bundles = [
        bundle(foreign(tmp_path / name, ca, f"{name}.example", name=name))
        for name in ["a", "b", "other"]
    ]
    with (
        FederatedServer(2, ties={0: "a", 1: "b"}, **files) as server,
        Caller(server.address, **bundles[0]) as a,
        Caller(server.address, **bundles[1]) as b,
        Caller(server.address, **bundles[2]) as other,
    ):
        waiting = a.add(0, 0)
        wait_until(lambda: waiting_ranks(server))
        assert_fail([a.add(0, 1)], "PERMISSION_DENIED", "'a'", "it is for rank 0")
        assert_fail([other.add(0, 1)], "PERMISSION_DENIED", "tied to another")
        assert_fail([other.add(0, 7)], "PERMISSION_DENIED", "tied to no rank")
        empty = other.channel.stream_unary(wire.PATHS["Allgather"]).future(iter([]))
        assert_fail([empty], "ABORTED")
        assert [floats(call) for call in [b.add(0, 1), waiting]] == [[2], [2]]
    with FederatedServer(2, **files) as server, Caller(server.address, **bundles[2]) as untied:
        untied.run_job(2)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"client_ca": None}, "missing: --client-ca"),
        ({"cert": None, "key": None, "client_ca": None}, "--insecure"),
        ({"insecure": True}, "not both"),
        ({"cert": "absent.pem"}, "No such file"),
        ({"key": "party-0/key.pem"}, "its own key"),
        ({"client_ca": "server/key.pem"}, "cannot use --client-ca"),
        ({"ties": {2: "a"}}, "cannot tie rank 2"),
        ({"ties": {0: ""}}, "common name"),
    ],
)
def test_settings_that_would_not_be_what_they_seem(certs, monkeypatch, change, words):
    monkeypatch.chdir(certs)
    with pytest.raises(InvalidArgument, match=words):
        FederatedServer(2, **tls_of(certs / "server") | change)


def test_an_expired_ca_is_named_at_the_start(tmp_path, monkeypatch):
    class Past(datetime):
        now = staticmethod(lambda _: datetime(2020, 1, 1, tzinfo=UTC))

    monkeypatch.setattr(certificates, "datetime", Past)
    write_bundles(tmp_path, 2, ["localhost"], days=30)
    with pytest.raises(InvalidArgument, match=r"expired on Jan 31 .* 2020"):
        FederatedServer(2, **tls_of(tmp_path / "server"))


def test_keys_are_private_and_all_different(certs):
    keys = list(certs.glob("*/key.pem"))
    assert len({key.read_bytes() for key in keys}) == 4
    assert {stat.S_IMODE(key.stat().st_mode) for key in keys} == {0o600}


def test_the_certificates_pass_openssls_strict_checks(certs):
    ends, up, down = [], ssl.MemoryBIO(), ssl.MemoryBIO()
    for name, protocol in [
        ("party-0", ssl.PROTOCOL_TLS_CLIENT),
        ("server", ssl.PROTOCOL_TLS_SERVER),
    ]:
        context = ssl.SSLContext(protocol)
        context.verify_mode, context.verify_flags = ssl.CERT_REQUIRED, ssl.VERIFY_X509_STRICT
        context.load_cert_chain(certs / name / "cert.pem", certs / name / "key.pem")
        context.load_verify_locations(certs / name / "ca.pem")
        ends.append(context)
    client = ends[0].wrap_bio(down, up, server_hostname="::1")
    server = ends[1].wrap_bio(up, down, server_side=True)
    for end in (client, server):
        with pytest.raises(ssl.SSLWantReadError):
            end.do_handshake()
    client.do_handshake()
    server.do_handshake()
    assert server.getpeercert()["subjectAltName"] == (("URI", "shoal://federated/rank/0"),)


def test_keys_are_never_overwritten(certs):
    before = (certs / "ca/key.pem").read_bytes()
    with pytest.raises(InvalidArgument, match="Name a new directory"):
        write_bundles(certs, 2, ["localhost"], days=1)
    assert (certs / "ca/key.pem").read_bytes() == before


@pytest.mark.parametrize(
    "host", ["", "a.example:9091", "https://a.example", "a b", "bücher.example"]
)
def test_a_host_that_no_party_could_match(tmp_path, host):
    with pytest.raises(InvalidArgument, match="not a host name"):
        write_bundles(tmp_path / "new", 2, [host], days=1)
    assert not (tmp_path / "new").exists()
