"""The server's loop, when grpcio's private layer has changed or its own timer fails."""

import math
from types import SimpleNamespace

import grpc
import pytest
from federated.callers import PATIENCE

from shoal.errors import Unavailable
from shoal.federated import FederatedServer, call_loop


@pytest.mark.parametrize(
    ("name", "replacement"),
    [("SendMessageOperation", None), ("Call", object), ("Server", type("Server", (), {}))],
)
def test_a_changed_grpcio_is_named_before_any_party_connects(monkeypatch, name, replacement):
    names = vars(call_loop._core) | {name: replacement}
    changed = SimpleNamespace(**{key: value for key, value in names.items() if value is not None})
    monkeypatch.setattr(call_loop, "_core", changed)
    with pytest.raises(Unavailable, match=f"grpcio {grpc.__version__}: .* pip install"):
        FederatedServer(2, insecure=True)


def test_an_error_in_the_timer_ends_the_calls_that_it_would_have_timed(caplog):
    held = []

    def fail_once_a_call_is_held():
        if held:
            raise MemoryError
        return math.inf

    handlers = {"/test/Hold": lambda call: held.append(True)}
    loop = call_loop.CallLoop(handlers, fail_once_a_call_is_held, fail_once_a_call_is_held, (), 4)
    address = f"127.0.0.1:{loop.start('127.0.0.1:0', None)}"
    with (
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError) as caught,
    ):
        channel.unary_unary("/test/Hold")(b"", timeout=PATIENCE)
    loop.stop(0)
    assert caught.value.code() != grpc.StatusCode.DEADLINE_EXCEEDED
    assert "stops after an error: MemoryError" in caplog.text
