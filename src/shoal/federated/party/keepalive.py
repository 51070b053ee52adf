"""The gRPC call that a party keeps open, by which the server tells a dead party from a busy one."""

import secrets
import threading
from contextlib import suppress

import grpc

from shoal.backoff import ExponentialBackoff
from shoal.federated import wire

_DECLINED = grpc.StatusCode.OK, grpc.StatusCode.UNIMPLEMENTED


class Keepalive:
    """An idle gRPC call that stays open while the party lives, so the server notices its death.

    The call is reopened if the connection breaks, and given up if the server declines it.
    """

    def __init__(self, channel: grpc.Channel) -> None:
        self.header = wire.PARTY_HEADER, secrets.token_bytes(16)
        self._method: grpc.UnaryUnaryMultiCallable[bytes, bytes]
        self._method = channel.unary_unary(f"/{wire.SERVICE}/{wire.ATTEND}")
        self._ended = threading.Event()
        self._call = self._method.future(b"", metadata=(self.header,))
        threading.Thread(target=self._renew, name="shoal-keepalive", daemon=True).start()

    def end(self) -> None:
        self._ended.set()
        self._call.cancel()

    def _renew(self) -> None:
        backoff = ExponentialBackoff(initial=0.05, maximum=0.5)
        with suppress(ValueError):  # the channel has been closed
            while self._call.code() not in _DECLINED:
                if self._ended.wait(backoff.next_delay()):
                    return
                self._call = self._method.future(b"", metadata=(self.header,))
                if self._ended.is_set():
                    self._call.cancel()
