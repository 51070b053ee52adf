"""Reads and writes the safetensors layout on an open file, with plain reads and writes.

The safetensors library maps a file to read it, which some FUSE mounts cannot do. It writes through
a temporary file that it names itself and only its owner can read, and it limits the header's size.
"""

import os
from typing import BinaryIO

import msgspec

from shoal.collective.transport.base import Array

_METADATA = "__metadata__"
_LENGTH_BYTES = 8
# Small enough that a file under way is seen to grow.
_CHUNK_BYTES = 16 << 20


class _Entry(msgspec.Struct):
    """A tensor's entry in the header. Its offsets count from the end of the header."""

    dtype: str = msgspec.field(name="dtype")
    shape: tuple[int, ...] = msgspec.field(name="shape")
    offsets: tuple[int, int] = msgspec.field(name="data_offsets")


def write_tensors(file: BinaryIO, tensors: dict[str, Array], metadata: dict[str, str]) -> None:
    """Write contiguous arrays of bools, integers or floats, and a header with `metadata`."""
    # The widest first, so that each is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    entries: dict[str, object] = {_METADATA: metadata}
    end = 0
    for name, array in ordered:
        kind = array.dtype.kind.upper()
        dtype = "BOOL" if kind == "B" else f"{kind}{8 * array.itemsize}"
        entries[name] = _Entry(dtype, array.shape, (end, end + array.nbytes))
        end += array.nbytes
    header = msgspec.json.encode(entries)
    header += b" " * (-len(header) % _LENGTH_BYTES)
    file.write(len(header).to_bytes(_LENGTH_BYTES, "little"))
    file.write(header)
    for _, array in ordered:
        data = bytes_of(array).data
        for start in range(0, len(data), _CHUNK_BYTES):
            file.write(data[start : start + _CHUNK_BYTES])


class TensorReader:
    """An open safetensors file. A malformed one raises ValueError or LookupError."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        self._start = _LENGTH_BYTES + length
        if self._start > self._size:
            raise ValueError("its header is incomplete")
        self._entries = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        self.metadata = msgspec.json.decode(
            self._entries.get(_METADATA, b"{}"), type=dict[str, str]
        )

    def read_into(self, name: str, array: Array) -> None:
        """Fill a contiguous array with the bytes of the tensor `name`."""
        begin, end = msgspec.json.decode(self._entries[name], type=_Entry).offsets
        if end - begin != array.nbytes or not 0 <= begin <= self._size - self._start - array.nbytes:
            raise ValueError(f"{name} is incomplete")
        self._file.seek(self._start + begin)
        self._file.readinto(bytes_of(array).data)  # type: ignore[attr-defined]


def bytes_of(array: Array) -> Array:
    return array.reshape(-1).view("uint8")
