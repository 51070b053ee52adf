"""Unmodified XGBoost in subprocesses: remote-controlled federated parties, and its own server.

A party reads one JSON command per line, and answers each with one line. It outlives its jobs, so
that no measurement or test pays for its start more than once.
"""

import hashlib
import json
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from benchmarks.support import loopback
from shoal.backoff import FixedBackoff

_COMMAND = [sys.executable, "-m", "benchmarks.workers.federated_party"]
_ROOT = Path(__file__).parents[2]


class Party:
    """A subprocess that runs XGBoost as one federated party, on command.

    Each answer is `{"result": ...}`, or `{"error": text}` if XGBoost raised.
    """

    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([*_COMMAND, "party"], cwd=_ROOT, text=True, **pipes)

    def send(self, command, **arguments):
        """Send the party a command (join, train or allreduce) without waiting for its answer."""
        print(json.dumps([command, arguments], default=str), file=self.process.stdin, flush=True)

    def receive(self):
        """Wait for the party's next answer, and return it."""
        return json.loads(self.process.stdout.readline())

    def join(self, address, size, rank, bundle=None):
        """Join a federated job as `rank`, leaving any earlier job. Calls count from 0 again."""
        self.send("join", address=address, size=size, rank=rank, bundle=bundle)
        if "error" in (answer := self.receive()):
            raise RuntimeError(answer["error"])

    def close(self):
        self.process.kill()
        self.process.communicate()


def train(parties, address, data, split, *, certs=None, **settings):
    """Run one job on an .npz file of `x` and `y`, and return each party's answer."""
    for rank, party in enumerate(parties):
        party.join(address, len(parties), rank, certs and certs / f"party-{rank}")
    for party in parties:
        party.send("train", data=data, split=split, **settings)
    return [party.receive() for party in parties]


def save_breast_cancer(path):
    from sklearn.datasets import load_breast_cancer

    x, y = load_breast_cancer(return_X_y=True)
    np.savez(path, x=x, y=y)
    return path


@contextmanager
def stock_server(parties, bundle=None):
    """Yield the address of XGBoost's own server, which listens on every interface."""
    loopback.require_confinement()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [str(parties), str(port), *([str(bundle)] if bundle else [])]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*_COMMAND, "server", *arguments], cwd=_ROOT, **quiet) as server:
        try:
            while not _is_listening(port):
                if server.poll() is not None:
                    raise RuntimeError(f"XGBoost's server ended with status {server.returncode}")
                FixedBackoff(0.02).sleep()
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class _Commands:
    """The commands that a party's subprocess runs, one method each."""

    def __init__(self, xgboost):
        self._xgboost = xgboost
        self._job = ExitStack()

    def join(self, address, size, rank, bundle):
        files = {"server_cert": "ca.pem", "client_cert": "cert.pem", "client_key": "key.pem"}
        tls = {f"federated_{use}_path": f"{bundle}/{name}" for use, name in files.items() if bundle}
        self._job.close()
        context = self._xgboost.collective.CommunicatorContext(
            dmlc_communicator="federated",
            federated_server_address=address,
            federated_world_size=size,
            federated_rank=rank,
            **tls,
        )
        self._job.enter_context(context)

    def train(self, data, split, trees=100, depth=4):
        xgboost = self._xgboost
        rank, size = xgboost.collective.get_rank(), xgboost.collective.get_world_size()
        with np.load(data) as arrays:
            x, y = arrays["x"], arrays["y"]
        began = time.perf_counter()
        if split == "rows":
            mine = xgboost.DMatrix(np.array_split(x, size)[rank], np.array_split(y, size)[rank])
        else:
            mine = xgboost.DMatrix(
                np.array_split(x, size, axis=1)[rank],
                y if rank == 0 else None,
                data_split_mode=xgboost.core.DataSplitMode.COL,
            )
        settings = {"objective": "binary:logistic", "max_depth": depth, "max_bin": 256}
        model = xgboost.train(settings, mine, trees)
        seconds = time.perf_counter() - began
        return {
            "sha256": hashlib.sha256(model.save_raw("ubj")).hexdigest(),
            "trees": model.num_boosted_rounds(),
            "seconds": seconds,
        }

    def allreduce(self, values, dtype="float64", op="SUM"):
        collective = self._xgboost.collective
        total = collective.allreduce(np.array(values, dtype), collective.Op[op])
        return total.astype(float).tolist()


def _run_party(xgboost):
    commands = _Commands(xgboost)
    for line in sys.stdin:
        command, arguments = json.loads(line)
        try:
            answer = {"result": getattr(commands, command)(**arguments)}
        except xgboost.core.XGBoostError as error:
            answer = {"error": str(error).partition("Stack trace")[0]}
        print(json.dumps(answer), flush=True)


def _serve(xgboost, parties, port, bundle=None):
    loopback.require_confinement()
    files = {"server_key": "key.pem", "server_cert": "cert.pem", "client_cert": "ca.pem"}
    tls = {f"{use}_path": f"{bundle}/{name}" for use, name in files.items() if bundle}
    xgboost.federated.run_federated_server(int(parties), int(port), **tls)


if __name__ == "__main__":
    sys.modules.update(sklearn=None, pandas=None)  # optional, and most of XGBoost's start
    import xgboost.federated

    xgboost.set_config(verbosity=0, nthread=1)
    {"party": _run_party, "server": _serve}[sys.argv[1]](xgboost, *sys.argv[2:])
