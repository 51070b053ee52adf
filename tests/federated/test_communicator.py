"""`FederatedCommunicator` against a real server: results, mismatches, TLS and failures."""

import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import reduce
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import trustme
from numpy.testing import assert_array_equal
from support.ranks import in_thread

from shoal.collective import Communicator
from shoal.collective.dtypes import NAMES, dtype_named
from shoal.errors import Forbidden, InvalidArgument, Mismatch, PeerLost, PeerTimeout, Unavailable
from shoal.federated import FederatedCommunicator, FederatedServer
from shoal.federated.party import connection

UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def join(server, size, rank, **options):
    return FederatedCommunicator(size, rank, server.address, insecure=True, **options)


def on_parties(size, function, **options):
    def party(rank):
        with join(server, size, rank) as world:
            return function(world)

    with (
        ThreadPoolExecutor(size) as pool,
        FederatedServer(size, insecure=True, **options) as server,
    ):
        return list(pool.map(party, range(size), timeout=60))


def values(rank, shape, dtype):
    numbers = np.asarray(np.random.default_rng(rank).integers(0, 6, shape))
    return np.asarray(numbers + 1j * rank if dtype.kind == "c" else numbers).astype(dtype)


def same(got, expected):
    assert_array_equal(got, expected, strict=True)


@contextmanager
def python(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def round_opened(monkeypatch):
    """An event that is set once the server has a request that waits for the other parties."""
    from shoal.federated.coordinator import RoundCoordinator

    opened, wait = threading.Event(), RoundCoordinator._hold
    monkeypatch.setattr(
        RoundCoordinator, "_hold", lambda *arguments: opened.set() or wait(*arguments)
    )
    return opened


def test_every_dtype_and_op_is_reduced_or_refused_as_by_shoal_world():
    def party(world):
        reduced = 0
        for dtype in [*map(dtype_named, sorted(NAMES)), np.dtype(">i4"), np.dtype(">c8")]:
            every = [values(rank, (2, 3), dtype) for rank in range(3)]
            for op, ufunc in UFUNCS.items():
                try:
                    Communicator.alone().allreduce(every[0].copy(), op)
                except InvalidArgument as error:
                    with pytest.raises(InvalidArgument, match=re.escape(str(error))):
                        world.allreduce(every[world.rank], op)
                else:
                    total = world.allreduce(every[world.rank].copy(), op)
                    same(total, reduce(ufunc, every).astype(dtype))
                    reduced += 1
        return reduced

    assert on_parties(3, party) == [96] * 3


def test_every_collective_on_any_shape_and_layout():
    def party(world):
        rank = world.rank
        for shape, dtype in [((), "f8"), ((0,), "i2"), ((4, 0), "f4"), ((2,), "?"), ((7, 2), "c8")]:
            every = np.stack([values(r, shape, np.dtype(dtype)) for r in range(3)])
            op = "xor" if dtype == "?" else "prod" if dtype in ("i2", "f8") else "sum"
            total = reduce(UFUNCS[op], every)
            a = every[rank, ...].copy("F" if rank else "C")
            gathered = world.allgather(a)
            same(gathered, every)
            assert gathered.flags.writeable
            if shape:
                same(world.reduce_scatter(a, op), np.array_split(total, 3)[rank])
                joined, lengths = world.allgatherv(a[:rank])
                same(joined, np.concatenate([every[r, :r] for r in range(3)]))
                assert lengths == [min(r, shape[0]) for r in range(3)]
            assert world.reduce(a, op, root=2) is a
            same(a, total if rank == 2 else every[rank])
            same(world.broadcast(a, root=2), total)
            world.barrier()

    on_parties(3, party)


def test_sums_follow_rank_order_and_may_pass_the_default_limit_of_grpc():
    def party(world):
        a = np.full(1_100_000, [1e8, -1e8, 1][world.rank], np.float32)
        return np.unique(world.allreduce(a)).tolist()

    assert on_parties(3, party) == [[1.0]] * 3


def test_parties_that_disagree_change_nothing_and_go_on():
    def party(world):
        r = world.rank
        for reason, name, a, arguments in [
            (r"shape \(3,", "allreduce", np.ones(2 + r), []),
            ("int32", "allreduce", np.ones(2, ["f4", "i4"][r]), []),
            ("op=.max", "allreduce", np.ones(2), [["min", "max"][r]]),
            (r"shape \(3, 2", "allreduce", np.ones([(2, 3), (3, 2)][r]), []),
            ("int32", "broadcast", np.ones(2, ["f4", "i4"][r]), []),
            ("root=1", "reduce", np.ones(2), ["sum", r]),
            ("root", "broadcast", np.ones(2), [r]),
            ("allgather", ["allreduce", "allgather"][r], np.ones(2), []),
            ("prod", "allreduce", np.ones(2, ["f4", "i4"][r]), ["prod"]),
            ("any, 3", "allgatherv", np.ones((1, 2 + r)), []),
        ]:
            with pytest.raises(Mismatch, match=f"(?s)disagree on .*{reason}.*rank {r} called"):
                getattr(world, name)(a, *arguments)
            assert (a == 1).all()
        with pytest.raises(InvalidArgument if r else Mismatch, match="cannot view this list"):
            world.allreduce([1.0] if r else np.ones(1))
        with pytest.raises(Mismatch, match="disagree"):
            world.broadcast(np.ones(2 + r))
        return world.allreduce(np.ones(1)).item()

    assert on_parties(2, party) == [2, 2]


def test_an_array_past_the_servers_limit_names_the_setting():
    def party(world):
        with pytest.raises(Unavailable, match="--max-message"):
            world.allreduce(np.ones(200))

    on_parties(2, party, max_message=1000)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"world_size": 0}, "world_size must be"),
        ({"world_size": "2"}, "world_size must be"),
        ({"rank": 2}, "rank must be a whole number from 0 to 1"),
        ({"rank": -1}, "rank must be"),
        ({"address": "localhost"}, "host:port"),
        ({"address": "http://localhost:1"}, "host:port"),
        ({"address": "localhost:70000"}, "host:port"),
        ({"timeout": 0}, "timeout must be"),
        ({"connect_timeout": float("nan")}, "connect_timeout must be"),
        ({"insecure": False}, "missing: cert, key, server_ca"),
        ({"insecure": False, "cert": "c", "key": "k"}, "missing: server_ca"),
        ({"cert": "c"}, "not both"),
        ({"insecure": False, "cert": "c", "key": "k", "server_ca": "s"}, "No such file"),
    ],
)
def test_bad_settings_are_refused_before_connecting(changes, reason):
    with FederatedServer(2, insecure=True) as server:
        settings = {"world_size": 2, "rank": 0, "address": server.address, "insecure": True}
        with pytest.raises(InvalidArgument, match=reason):
            FederatedCommunicator(**settings | changes)


def test_a_party_waits_for_a_late_server_but_not_past_its_deadline(monkeypatch):
    tried, probe = threading.Semaphore(0), connection._probe
    with socket.socket() as placeholder:
        placeholder.bind(("127.0.0.1", 0))
        port = placeholder.getsockname()[1]
        with pytest.raises(PeerTimeout, match=rf"127.0.0.1:{port} within 0.1 s.*refused"):
            FederatedCommunicator(1, 0, f"127.0.0.1:{port}", insecure=True, connect_timeout=0.1)
        monkeypatch.setattr(connection, "_probe", lambda *a: (probe(*a), tried.release())[0])
        early = in_thread(FederatedCommunicator, 1, 0, f"127.0.0.1:{port}", insecure=True)
        assert tried.acquire(timeout=20)
    with FederatedServer(1, port, insecure=True), early.result(20) as world:
        assert world.allreduce(np.array(7)) == 7


def test_mutual_tls_and_each_way_to_get_it_wrong(tmp_path):
    ca, stranger = trustme.CA(), trustme.CA()

    def pem(name, blob):
        blob.write_to_path(tmp_path / name)
        return tmp_path / name

    def identity(name, issuer, host):
        leaf = issuer.issue_cert(host)
        both = pem(name, leaf.private_key_and_cert_chain_pem)
        return {"cert": both, "key": both}

    roots, other_roots = pem("ca", ca.cert_pem), pem("other", stranger.cert_pem)
    good = identity("party", ca, "party.example") | {"server_ca": roots}
    with FederatedServer(1, client_ca=roots, **identity("server", ca, "127.0.0.1")) as server:
        with FederatedCommunicator(1, 0, server.address, **good) as world:
            assert world.allgather(np.array(7)).tolist() == [7]
        with pytest.raises(Forbidden, match="CERTIFICATE_VERIFY_FAILED"):
            FederatedCommunicator(1, 0, server.address, **good | {"server_ca": other_roots})
        # A server that turns a party away may just hang up, as a tunnel does before it starts.
        for settings in [good | identity("intruder", stranger, "x.example"), {"insecure": True}]:
            with pytest.raises((Forbidden, PeerTimeout), match="both sides use TLS"):
                FederatedCommunicator(1, 0, server.address, connect_timeout=0.1, **settings)
    misnamed = FederatedServer(1, client_ca=roots, **identity("misnamed", ca, "other.example"))
    for server in (misnamed, FederatedServer(1, insecure=True)):
        with server, pytest.raises(Forbidden, match="TLS with the federated server"):
            FederatedCommunicator(1, 0, server.address, connect_timeout=5, **good)


@pytest.mark.parametrize(
    ("on_server", "on_party", "reason"),
    [({"round_timeout": 0.1}, {}, "rank 1 did not come"), ({}, {"timeout": 0.1}, "within 0.1 s")],
)
def test_a_party_that_never_comes_ends_the_wait(on_server, on_party, reason):
    with FederatedServer(2, insecure=True, **on_server) as server:
        world = join(server, 2, 0, **on_party)
        with pytest.raises(PeerTimeout, match=reason):
            world.barrier()
        with pytest.raises(PeerLost, match=f"cannot be used since barrier failed.*{reason}"):
            world.barrier()


def test_closing_from_another_thread_ends_the_open_call(round_opened):
    with FederatedServer(2, insecure=True) as server:
        leaver = join(server, 2, 1, timeout=None)
        waiting = in_thread(leaver.barrier)
        assert round_opened.wait(20)
        with pytest.raises(InvalidArgument, match="another thread"):
            leaver.barrier()
        leaver.close()
        assert isinstance(waiting.exception(20), PeerLost)
        with pytest.raises(InvalidArgument, match="closed"):
            leaver.barrier()


SERVER = """
import logging, sys, time
from shoal.federated import FederatedServer, coordinator
coordinator._FIRST_NOTICE = 0.01
server = FederatedServer(2, insecure=True)
print(server.address, flush=True)
logging.basicConfig(stream=sys.stdout, level="INFO")
time.sleep(60)
"""


def test_a_server_that_freezes_or_is_killed_ends_the_wait(monkeypatch):
    with python(SERVER) as process:
        address = process.stdout.readline().strip()
        patient = FederatedCommunicator(2, 0, address, insecure=True)
        options = [(k, v // 40 if k.endswith("_ms") else v) for k, v in connection._OPTIONS]
        monkeypatch.setattr(connection, "_OPTIONS", options)
        hasty = FederatedCommunicator(2, 1, address, insecure=True)
        waiting = in_thread(patient.barrier)
        assert "waiting for rank 1" in process.stdout.readline()
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)  # its threads stop one by one
        with pytest.raises(PeerLost, match=f"lost the federated server at {address}"):
            hasty.barrier()
        assert not waiting.done()
        process.kill()
        with pytest.raises(PeerLost, match=f"lost the federated server at {address}"):
            waiting.result(10)


STOCK_PARTY = """
import sys
sys.modules.update(sklearn=None, pandas=None)  # optional, and most of XGBoost's start
import numpy as np
from xgboost import collective

with collective.CommunicatorContext(
    dmlc_communicator="federated",
    federated_server_address=sys.argv[1],
    federated_world_size=3,
    federated_rank=1,
):
    print(collective.allreduce(np.arange(3.0), collective.Op.SUM).tolist())
    print(collective.allreduce(np.array([9, 0], np.int32), collective.Op.MAX).tolist())
    print(collective.broadcast("from XGBoost", 1), flush=True)
    collective.allreduce(np.ones(1), collective.Op.SUM)
"""


@pytest.mark.skipif(not find_spec("xgboost"), reason="needs xgboost")
def test_a_session_is_shared_with_a_stock_party_whose_death_is_named(round_opened):
    def party(world):
        assert world.allreduce(np.arange(3.0)).tolist() == [0, 3, 6]
        assert world.allreduce(np.array([1, world.rank], np.int32), "max").tolist() == [9, 2]
        length = world.broadcast(np.zeros((), np.uint64), root=1)
        assert b"from XGBoost" in world.broadcast(bytearray(int(length)), root=1)

    with (
        FederatedServer(3, insecure=True, round_timeout=60) as server,
        python(STOCK_PARTY, server.address) as stock,
        join(server, 3, 0) as first,
        join(server, 3, 2) as last,
    ):
        for done in [in_thread(party, world) for world in (first, last)]:
            done.result(60)
        said = [stock.stdout.readline() for _ in range(3)]
        assert said == ["[0.0, 3.0, 6.0]\n", "[9, 2]\n", "from XGBoost\n"]
        while not (round := server._coordinator._rounds.open) or 1 not in round.calls:
            assert round_opened.wait(20)
            round_opened.clear()
        waiting = in_thread(first.allreduce, np.ones(1))
        stock.kill()
        with pytest.raises(PeerLost, match="rank 1 left"):
            waiting.result(20)


def test_the_averaging_example_learns_the_same_weights_at_every_party(capsys):
    example = Path(__file__).parents[2] / "examples" / "federated_averaging.py"
    names = runpy.run_path(str(example), run_name="__main__")
    lines = [line.partition(": ")[2] for line in capsys.readouterr().out.splitlines()]
    assert lines == lines[:1] * 3
    weights, accuracy = names["results"][0]
    np.testing.assert_allclose(weights, names["TRUE_WEIGHTS"], atol=0.5)
    assert accuracy > 0.85
