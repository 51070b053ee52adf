"""Real XGBoost parties, in each situation in which XGBoost's own server hangs or is wrong."""

import re
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from federated.callers import running, waiting_ranks
from support.cli import wait_until
from support.confined import run_inside

from benchmarks.workers.federated_party import Party, save_breast_cancer, train
from shoal.federated import FederatedServer

pytestmark = pytest.mark.skipif(not find_spec("xgboost"), reason="needs xgboost==3.2.0")


@pytest.fixture(scope="module", autouse=True)
def quick_stops():
    """Shorten the server's stop grace. An idle XGBoost party makes each close use all of it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shoal.federated.server._STOP_GRACE", 0.05)
        yield


@pytest.fixture(scope="module")
def pool():
    parties = []
    yield parties
    for party in parties:
        party.close()


@pytest.fixture
def join(pool, request):
    """A function that joins XGBoost party processes, which are reused between tests, to a job."""

    def join(address, ranks, size=None):
        for party in [party for party in pool if party.process.poll() is not None]:
            party.close()
            pool.remove(party)
        pool.extend(Party() for _ in range(len(ranks) - len(pool)))
        for party, rank in zip(pool, ranks, strict=False):
            party.join(address, size or len(ranks), rank)
        return pool[: len(ranks)]

    failures = request.session.testsfailed
    yield join
    if request.session.testsfailed > failures:
        # A party may be frozen, or wait for ever for a closed server, and would hang the next test.
        while pool:
            pool.pop().close()


@pytest.fixture(scope="module")
def two():
    with FederatedServer(2, insecure=True) as server:
        yield server


@pytest.fixture(scope="module")
def three():
    with FederatedServer(3, insecure=True) as server:
        yield server


def add(parties, values=(1,), **how):
    for party in parties:
        party.send("allreduce", values=values, **how)


def assert_results(parties, expected):
    assert [party.receive() for party in parties] == [{"result": expected}] * len(parties)


def assert_errors(parties, *words):
    for party in parties:
        answer = party.receive()
        assert all(word in answer.get("error", "") for word in words), answer


def begin(parties):
    add(parties)
    assert_results(parties, [len(parties)])
    return parties


def shorten_round_timeout(server):
    """Shorten the round timeout once a job runs. On a busy machine, parties start seconds apart."""
    rounds = server._coordinator._rounds
    rounds._timeout = 0.5
    if round := rounds.open:
        round.deadline = round.opened + 0.5


def kill(party):
    party.process.kill()
    party.process.wait()


@pytest.mark.long
def test_the_models_are_those_of_xgboosts_own_server():
    run_inside(Path(__file__).with_name("inside_stock_server.py"))


def test_a_second_job_uses_the_same_server(join, two):
    for _ in range(3):
        begin(begin(join(two.address, [0, 1])))


def test_a_party_never_comes(join):
    with FederatedServer(3, insecure=True, round_timeout=0.3) as server:
        add(parties := join(server.address, [1], size=3))
        assert_errors(parties, "rank 0 and rank 2 did not come to round 0")


def test_a_party_restarts(join, two):
    parties = begin(join(two.address, [0, 1]))
    parties[1].join(two.address, 2, 1)
    add(parties)
    assert_errors(parties, "rank 1 started again while rank 0 was in round 1")


def test_two_parties_claim_one_rank(join, two):
    add(parties := join(two.address, [1, 1]))
    assert_errors(parties, "two parties claim rank 1")


def test_the_parties_believe_in_three_and_the_server_in_two(join, two):
    parties = join(two.address, [0, 1, 2])
    add(parties[:1])
    wait_until(lambda: waiting_ranks(two))
    add(parties[2:])
    wait_until(lambda: two._coordinator._rounds.open.fault)
    add(parties[1:2])
    assert_errors(parties, "rank 2 is out of range", "--parties 2")


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"op": "MAX"}, "rank 0 sent SUM, and rank 1 sent MAX"),
        ({"values": [1, 2]}, "rank 0 sent 8 bytes, and rank 1 sent 16 bytes"),
        ({"dtype": "int64"}, "rank 0 sent DOUBLE, and rank 1 sent INT64"),
        ({"op": "BITWISE_OR"}, "rank 1 asked for BITWISE_OR of DOUBLE"),
    ],
)
def test_calls_that_do_not_fit_together(join, two, odd, words):
    parties = begin(join(two.address, [0, 1]))
    add(parties[:1])
    add(parties[1:], **odd)
    assert_errors(parties, words)


@pytest.mark.parametrize("dtype", ["int16", "uint16", "float16", "longdouble"])
def test_types_that_xgboosts_server_cannot_reduce(join, two, dtype):
    add(parties := join(two.address, [0, 1]), [3, 300], dtype=dtype)
    assert_results(parties, [6, 600])


def test_float_sums_do_not_depend_on_who_comes_first(join, three):
    parties = join(three.address, [0, 1, 2])
    for order in [(0, 1, 2), (2, 1, 0), (0, 2, 1)]:
        for arrived, rank in enumerate(order):
            wait_until(lambda arrived=arrived: len(waiting_ranks(three)) == arrived)
            add([parties[rank]], [[1e17, -1e17, 1][rank]])
        assert_results(parties, [1])


def test_the_server_dies_during_a_call(join):
    with running("--parties=2", "--insecure") as (process, address):
        waits, _ = begin(join(address, [0, 1]))
        add([waits])
        while "round 1: waiting for rank 1" not in (line := process.stderr.readline()):
            assert line
        process.kill()
        assert_errors([waits], "RPC failed. 14")


def test_messages_far_past_grpcs_default_limit_and_then_past_ours(join, two, tmp_path):
    """With 2,000 features, the histogram of one tree node is 8 MB."""
    x = np.random.default_rng(17).random((4000, 2000), np.float32)
    np.savez(data := tmp_path / "wide.npz", x=x, y=x[:, 0] + x[:, 1] > 1)
    parties = join(two.address, [0, 1])
    first, second = (
        a["result"] for a in train(parties, two.address, data, "rows", trees=3, depth=3)
    )
    assert (first["sha256"], first["trees"]) == (second["sha256"], 3)

    with FederatedServer(2, insecure=True, max_message=4 << 20) as server:
        for answer in train(parties, server.address, data, "rows", trees=3, depth=3):
            assert "limit of 4 MiB. Raise its --max-message" in answer["error"]


def test_a_party_dies_after_sending(join, three):
    stays, dies, late = begin(join(three.address, [0, 1, 2]))
    add([stays, dies])
    wait_until(lambda: waiting_ranks(three) == {0, 1})
    kill(dies)
    assert_errors([stays], "rank 1 left during round 1")
    add([late])
    assert_errors([late], "rank 1 left during round 1")


def test_a_party_freezes_and_another_dies_between_calls(join):
    with FederatedServer(3, insecure=True) as server:
        stays, freezes, dies = begin(join(server.address, [0, 1, 2]))
        freezes.process.send_signal(signal.SIGSTOP)
        kill(dies)
        shorten_round_timeout(server)
        add([stays])
        assert_errors([stays], "rank 1 and rank 2 did not come to round 1 within 0.5s")
        freezes.process.send_signal(signal.SIGCONT)
        add([freezes])
        assert_errors([freezes], "rank 1 and rank 2 did not come to round 1")


@pytest.mark.parametrize("split", ["rows", "columns"])
def test_training_ends_in_an_error_when_a_party_is_killed(join, split, tmp_path):
    data = save_breast_cancer(tmp_path / "data.npz")
    with FederatedServer(2, insecure=True) as server:
        stays, dies = join(server.address, [0, 1])
        for party in (stays, dies):
            party.send("train", data=data, split=split, trees=10**6)
        wait_until(lambda: server._coordinator._rounds._expected > 50)
        kill(dies)
        shorten_round_timeout(server)
        assert re.search("rank 1 (left|did not come)|broke off", stays.receive()["error"])


def test_the_example():
    example = Path(__file__).parents[2] / "examples" / "federated_xgboost.py"
    output = subprocess.check_output([sys.executable, example], text=True)
    for split in ["rows", "columns"]:
        found = re.findall(rf"by {split}, rank \d: accuracy ([\d.]+)%, model (\w+)", output)
        assert found == [found[0]] * 3
        assert float(found[0][0]) > 95
