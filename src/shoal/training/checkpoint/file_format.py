"""The checkpoint file format: a safetensors file, which any safetensors reader can open.

Each array is a tensor named by its path, such as `state['w']`. The file's header has the format's
version, a `_Metadata` as JSON, and a checksum of that JSON and the arrays.
"""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from msgspec import Struct, field

from shoal.collective.dtypes import BFLOAT16
from shoal.collective.transport.base import Array
from shoal.errors import CheckpointError
from shoal.protocol.codec import decode, encode
from shoal.training.replica import Snapshot, StateSignature, StateVersion
from shoal.training.state.packing import BufferPool, decode_layout

FORMAT = "1"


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


def write_checkpoint(path: Path, call: int, signature: StateSignature, snapshot: Snapshot) -> None:
    version, layout, views = snapshot.version, snapshot.state.layout, snapshot.state.leaves
    metadata = encode(
        _Metadata(call, version.rounds, version.is_done, signature, layout.encoded.decode())
    )
    tensors = {
        f"state{leaf.path}": view if _is_portable(leaf.dtype) else _bytes_of(view)
        for leaf, view in zip(layout.leaves, views, strict=True)
    }
    header = {
        "shoal_format": FORMAT,
        "shoal": metadata.decode(),
        "crc32": _checksum(metadata, views),
    }
    try:
        safetensors.numpy.save_file(tensors, path, header)
    except safetensors.SafetensorError as error:
        raise OSError(f"writing in {path.parent} failed: {error}") from error


def read_checkpoint(
    path: Path, name: str, call: int, signature: StateSignature, generation: int
) -> Snapshot:
    """Read a checkpoint, and refuse one that is damaged or was written by a different call.

    `name` is what errors call the file.
    """
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            metadata = _parse_metadata(header, name)
            _require_match(metadata, name, call, signature)
            state = BufferPool().take(decode_layout(metadata.layout.encode()))
            views = state.leaves
            for leaf, view in zip(state.layout.leaves, views, strict=True):
                _bytes_of(view)[:] = _bytes_of(file.get_tensor(f"state{leaf.path}"))
        if header["crc32"] != _checksum(header["shoal"].encode(), views):
            raise ValueError("its checksum is wrong")
    except (safetensors.SafetensorError, OSError, ValueError, LookupError, TypeError) as error:
        raise CheckpointError(
            f"{name} is damaged ({error}). Restore it from a copy, or remove it to start afresh."
        ) from None
    return Snapshot(StateVersion(metadata.rounds, generation, metadata.is_done), state)


def saved_iterations(path: Path) -> int:
    """Return how many iterations a checkpoint has finished, or -1 if it cannot be read."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return _parse_metadata(file.metadata() or {}, str(path)).rounds
    except (safetensors.SafetensorError, OSError, ValueError, LookupError):
        return -1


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


def _require_match(metadata: _Metadata, name: str, call: int, signature: StateSignature) -> None:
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


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _checksum(metadata: bytes, arrays: list[Array]) -> str:
    crc = zlib.crc32(metadata)
    for array in arrays:
        crc = zlib.crc32(_bytes_of(array).data, crc)
    return f"{crc:08x}"
