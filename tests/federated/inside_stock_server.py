"""XGBoost trains the same models with its own server and ours. Run by `test_stock_parties.py`."""

from contextlib import ExitStack, closing

import pytest
from federated.callers import tls_of

from benchmarks.workers.federated_party import Party, save_breast_cancer, stock_server, train
from shoal.federated import FederatedServer
from shoal.federated.certificates import write_bundles

TREES = 12


@pytest.fixture(scope="module")
def parties():
    with ExitStack() as stack:
        yield [stack.enter_context(closing(Party())) for _ in range(3)]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stock")
    save_breast_cancer(directory / "data.npz")
    write_bundles(directory / "certs", 3, ["127.0.0.1"], days=1)
    return directory


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("security", ["plain", "mutual TLS"])
def test_the_models_are_byte_identical(parties, directory, size, security, monkeypatch):
    monkeypatch.setattr("shoal.federated.server._STOP_GRACE", 0.05)  # idle parties use it all
    certs = None if security == "plain" else directory / "certs"
    data = directory / "data.npz"

    def models(address, split):
        answers = train(parties[:size], address, data, split, certs=certs, trees=TREES)
        assert all(answer.get("result", {}).get("trees") == TREES for answer in answers), answers
        return [answer["result"]["sha256"] for answer in answers]

    settings = tls_of(certs / "server") if certs else {"insecure": True}
    with FederatedServer(size, **settings) as ours:
        for split in ["rows", "columns"]:
            with stock_server(size, certs and certs / "server") as theirs:
                assert models(ours.address, split) == models(theirs, split)
