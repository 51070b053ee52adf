"""Encoding records as JSON, and decoding them with type checks."""

import json
from typing import TypeVar

import msgspec

T = TypeVar("T")

# The standard library writes the JSON because it can spell the lone surrogates that stand for
# bytes which are not UTF-8, and commands, paths and environments may hold those.
_to_json = json.JSONEncoder(separators=(",", ":")).encode


def encode(record: object) -> bytes:
    return _to_json(msgspec.to_builtins(record, str_keys=True)).encode()


def decode(data: bytes | bytearray | str, kind: type[T]) -> T:
    """Parse JSON as an instance of `kind`. Raises ValueError if it is malformed or does not fit."""
    try:
        return msgspec.convert(json.loads(data), kind, str_keys=True)
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(str(error)) from error
