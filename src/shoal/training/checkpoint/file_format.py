"""The checkpoint file format: a safetensors file, which any safetensors reader can open.

Each array is a tensor named by its path, such as `state['w']`. The file's header has the format's
version, a `_Metadata` as JSON, and a checksum of that JSON and the arrays.

A *reference* is a file with no tensors, which names a checkpoint by its checksum.
"""

import errno
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct, field

from shoal.collective.dtypes import BFLOAT16
from shoal.collective.transport.base import Array
from shoal.errors import CheckpointError
from shoal.protocol.codec import decode, encode
from shoal.training.checkpoint.safetensors_io import TensorReader, bytes_of, write_tensors
from shoal.training.replica import Snapshot, StateSignature, StateVersion
from shoal.training.state.packing import BufferPool, decode_layout

T = TypeVar("T")

FORMAT = "1"
_REFERENCE = "shoal_reference"
_MALFORMED = (ValueError, LookupError, TypeError)
_STALE_TRIES = 5


# Field names are spelt out so that renaming an attribute cannot change the checkpoint format.
class _Metadata(Struct, frozen=True):
    """What a checkpoint records besides its arrays.

    `call` numbers the script's calls of `iterate` or `train`, and `rounds` counts iterations.
    """

    call: int = field(name="call")
    rounds: int = field(name="rounds")
    is_done: bool = field(name="is_done")
    signature: StateSignature = field(name="identity")
    layout: str = field(name="layout")


class Summary(NamedTuple):
    """What a checkpoint's header says of it."""

    call: int
    signature: StateSignature
    rounds: int
    checksum: str


def write_checkpoint(
    file: BinaryIO, call: int, signature: StateSignature, snapshot: Snapshot
) -> None:
    metadata, views = _encode_metadata(call, signature, snapshot), snapshot.state.leaves
    tensors = {
        f"state{leaf.path}": view if _is_portable(leaf.dtype) else bytes_of(view)
        for leaf, view in zip(snapshot.state.layout.leaves, views, strict=True)
    }
    header = {
        "shoal_format": FORMAT,
        "shoal": metadata.decode(),
        "crc32": _checksum(metadata, views),
    }
    write_tensors(file, tensors, header)


def checksum_of(call: int, signature: StateSignature, snapshot: Snapshot) -> str:
    """Return the checksum that a checkpoint of this snapshot has."""
    return _checksum(_encode_metadata(call, signature, snapshot), snapshot.state.leaves)


def read_checkpoint(
    path: Path,
    name: str,
    call: int,
    signature: StateSignature,
    generation: int,
    advice: str | None = None,
) -> Snapshot | None:
    """Read a checkpoint, if there is one. Refuse one that is damaged or is a different call's.

    `name` is what errors call the file, and `advice` is the remedy for damage, if one is known.
    """

    def read(reader: TensorReader) -> Snapshot:
        header = reader.metadata
        metadata = _parse_metadata(header, name)
        require_match(metadata, name, call, signature)
        state = BufferPool().take(decode_layout(metadata.layout.encode()))
        for leaf, view in zip(state.layout.leaves, state.leaves, strict=True):
            reader.read_into(f"state{leaf.path}", view)
        if header["crc32"] != _checksum(header["shoal"].encode(), state.leaves):
            raise ValueError("its checksum is wrong")
        return Snapshot(StateVersion(metadata.rounds, generation, metadata.is_done), state)

    try:
        return _read(path, read)
    except OSError as error:
        raise CheckpointError(
            f"cannot read {name}: {error.strerror}. Check its permissions and its file system."
        ) from None
    except _MALFORMED as error:
        remedy = advice or "Restore it from a copy, or remove it to start afresh."
        raise CheckpointError(f"{name} is damaged ({error}). {remedy}") from None


def read_summary(path: Path) -> Summary | None:
    """Return a checkpoint's summary, or None if it is missing or its header is damaged."""

    def read(reader: TensorReader) -> Summary:
        metadata = _parse_metadata(reader.metadata, str(path))
        return Summary(metadata.call, metadata.signature, metadata.rounds, reader.metadata["crc32"])

    try:
        return _read(path, read)
    except _MALFORMED:
        return None


def saved_iterations(path: Path) -> int:
    """Return how many iterations a checkpoint has finished, or -1 if it is missing or damaged."""
    summary = read_summary(path)
    return summary.rounds if summary else -1


def write_reference(file: BinaryIO, checksum: str) -> None:
    write_tensors(file, {}, {_REFERENCE: checksum})


def read_reference(path: Path) -> str | None:
    """Return the checksum in a reference, or None if the file is not one."""
    try:
        return _read(path, lambda reader: reader.metadata.get(_REFERENCE))
    except _MALFORMED:
        return None


def _read(path: Path, read: Callable[[TensorReader], T], tries: int = _STALE_TRIES) -> T | None:
    """Return what `read` makes of a file, or None if there is no such file.

    On NFS a file goes stale when another node replaces it, and must be opened again.
    """
    try:
        with path.open("rb") as file:
            return read(TensorReader(file))
    except FileNotFoundError:
        return None
    except OSError as error:
        if error.errno != errno.ESTALE or tries == 1:
            raise
    time.sleep(0.1)
    return _read(path, read, tries - 1)


def _encode_metadata(call: int, signature: StateSignature, snapshot: Snapshot) -> bytes:
    version, layout = snapshot.version, snapshot.state.layout.encoded.decode()
    return encode(_Metadata(call, version.rounds, version.is_done, signature, layout))


def _parse_metadata(header: dict[str, str], name: str) -> _Metadata:
    if "shoal_format" not in header:
        raise CheckpointError(
            f"{name} is not a shoal checkpoint. Move it, or choose another directory."
        )
    if header["shoal_format"] != FORMAT:
        raise CheckpointError(
            f"{name} has format {header['shoal_format']}, and this shoal reads format {FORMAT}. "
            "Upgrade shoal."
        )
    return decode(header["shoal"], _Metadata)


def require_match(
    metadata: Summary | _Metadata, name: str, call: int, signature: StateSignature
) -> None:
    """Refuse a checkpoint that a different call wrote."""
    if metadata.call != call:
        theirs, ours = f"call {metadata.call} of the script", f"number {call}"
    elif metadata.signature != signature:
        theirs, ours = metadata.signature.describe_difference(signature)
    else:
        return
    raise CheckpointError(
        f"{name} was made with {theirs}, but this call has {ours}. "
        "Call it as before, or give checkpoint= a new directory."
    )


def _is_portable(dtype: np.dtype[Any]) -> bool:
    """Return whether safetensors can hand this dtype to NumPy. Others are stored as bytes."""
    return dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype.name != BFLOAT16


def _checksum(metadata: bytes, arrays: list[Array]) -> str:
    crc = zlib.crc32(metadata)
    for array in arrays:
        crc = zlib.crc32(bytes_of(array).data, crc)
    return f"{crc:08x}"
