"""Helpers that start federated servers and send them raw requests over real gRPC."""

import subprocess
import sys
from contextlib import contextmanager

import grpc
import numpy as np
import pytest

from shoal.federated import FederatedServer, wire

PATIENCE = 30  # far below the servers' round timeout, so a hang cannot pass for a prompt error


class Caller:
    """A gRPC client that sends whatever request a test gives it, for any rank."""

    def __init__(self, address, ca=None, cert=None, key=None):
        options = [*wire.LARGE_MESSAGE_OPTIONS, ("grpc.enable_http_proxy", 0)]
        if ca is None:
            self.channel = grpc.insecure_channel(address, options)
        else:
            tls = grpc.ssl_channel_credentials(*(f and f.read_bytes() for f in (ca, key, cert)))
            self.channel = grpc.secure_channel(address, tls, options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def send_bytes(self, method, message):
        send = self.channel.unary_unary(wire.PATHS[method])
        return send.future(message, timeout=PATIENCE)

    def send(self, method, sequence, rank, data=b"", **fields):
        request = wire.REQUESTS[method](
            sequence_number=sequence, rank=rank, send_buffer=data, **fields
        )
        return self.send_bytes(method, request.SerializeToString())

    def add(self, sequence, rank, *values):
        data = np.array(values or [1], "f8").tobytes()
        return self.send("Allreduce", sequence, rank, data, data_type=2, reduce_operation=2)

    def run_job(self, parties, rounds=1):
        for sequence in range(rounds):
            calls = [self.add(sequence, rank, rank + sequence) for rank in range(parties)]
            for call in calls:
                assert floats(call) == [sum(range(parties)) + parties * sequence]


def bundle(directory):
    return {
        "ca": directory / "ca.pem",
        "cert": directory / "cert.pem",
        "key": directory / "key.pem",
    }


def tls_of(directory):
    files = bundle(directory)
    return {"client_ca": files.pop("ca"), **files}


@contextmanager
def serving(parties, **settings):
    with (
        FederatedServer(parties, insecure=True, **settings) as server,
        Caller(server.address) as caller,
    ):
        yield server, caller


@contextmanager
def running(*flags):
    """Run `shoal federated serve` with `flags`, and yield its process and its address."""
    command = [sys.executable, "-m", "shoal", "federated", "serve", "--port=0", *map(str, flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            yield process, line.split()[-1]
        finally:
            process.kill()


def waiting_ranks(server):
    """Return the ranks whose requests are in the server's open round."""
    round = server._coordinator._rounds.open
    return set(round.calls) if round else set()


def reply(call):
    return wire.Reply.FromString(call.result()).receive_buffer


def floats(call):
    return np.frombuffer(reply(call), "f8").tolist()


def assert_fail(calls, code, *words):
    for call in calls:
        with pytest.raises(grpc.RpcError):
            call.result()
        assert call.code().name == code, call.details()
        assert all(word in call.details() for word in words), call.details()
