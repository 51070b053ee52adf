"""The wire format of a message: two lengths, the message as JSON, and a payload of raw bytes.

A peer that breaks these rules is treated like one that hung up: both raise ConnectionError.
"""

import struct
from typing import TypeVar

from shoal.protocol.codec import decode, encode
from shoal.protocol.messages import AnyMessage, Message

M = TypeVar("M", bound=Message)

LENGTHS = struct.Struct("!II")
MAX_FRAME_BYTES = 32 << 20
MAX_HANDSHAKE_BYTES = 4096  # before a peer has proved the secret
FILE_CHUNK_BYTES = 1 << 20


def pack(message: Message, payload: bytes = b"") -> bytes:
    text = encode(message)
    return b"".join([LENGTHS.pack(len(text), len(payload)), text, payload])


def unpack(frame: bytes) -> tuple[Message, bytes]:
    """Return the message and the payload of one whole frame, as `pack` made it."""
    prefix, rest = frame[: LENGTHS.size], frame[LENGTHS.size :]
    if len(prefix) < LENGTHS.size:
        raise ConnectionError("the peer does not speak shoal's protocol")
    text_length, _ = unpack_lengths(prefix, len(rest))
    return unpack_message(rest[:text_length]), rest[text_length:]


def unpack_lengths(prefix: bytes, limit: int) -> tuple[int, int]:
    text_length, payload_length = LENGTHS.unpack(prefix)
    if text_length + payload_length > limit:
        raise ConnectionError("the peer does not speak shoal's protocol")
    return text_length, payload_length


def unpack_message(text: bytes) -> Message:
    try:
        message: Message = decode(text, AnyMessage)  # type: ignore[arg-type]
    except ValueError as error:
        raise ConnectionError(f"the peer sent a malformed message: {error}") from error
    return message


def expect(message: Message, kind: type[M]) -> M:
    if not isinstance(message, kind):
        raise ConnectionError(f"expected {kind.__name__}, got {type(message).__name__}")
    return message
