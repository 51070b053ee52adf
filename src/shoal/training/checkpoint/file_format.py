"""A state as a safetensors file, which any safetensors reader can open.

Each array is a tensor named by its path, such as `state['w']`. The metadata has the format's
version, the `_Metadata` as JSON, and a checksum of the facts and the arrays.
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
    call: int = field(name="call")
    rounds: int = field(name="rounds")
    is_done: bool = field(name="is_done")
    identity: StateSignature = field(name="identity")
    layout: str = field(name="layout")


def write_checkpoint(path: Path, call: int, identity: StateSignature, snapshot: Snapshot) -> None:
    stamp, layout, views = snapshot.stamp, snapshot.state.layout, snapshot.state.leaves
    facts = encode(_Metadata(call, stamp.rounds, stamp.is_done, identity, layout.encoded.decode()))
    tensors = {
        f"state{leaf.path}": view if _is_portable(leaf.dtype) else _bytes_of(view)
        for leaf, view in zip(layout.leaves, views, strict=True)
    }
    metadata = {"shoal_format": FORMAT, "shoal": facts.decode(), "crc32": _checksum(facts, views)}
    try:
        safetensors.numpy.save_file(tensors, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"writing in {path.parent} failed: {error}") from error


def read_checkpoint(
    path: Path, name: str, call: int, identity: StateSignature, generation: int
) -> Snapshot:
    """Refuses a file that is damaged or is not this call's. `name` is what errors call it."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            facts = _facts_of(metadata, name)
            _require_match(facts, name, call, identity)
            state = BufferPool().take(decode_layout(facts.layout.encode()))
            views = state.leaves
            for leaf, view in zip(state.layout.leaves, views, strict=True):
                _bytes_of(view)[:] = _bytes_of(file.get_tensor(f"state{leaf.path}"))
        if metadata["crc32"] != _checksum(metadata["shoal"].encode(), views):
            raise ValueError("its checksum is wrong")
    except (safetensors.SafetensorError, OSError, ValueError, LookupError, TypeError) as error:
        raise CheckpointError(
            f"{name} is damaged ({error}). Restore it from a copy, or remove it to start afresh."
        ) from None
    return Snapshot(StateVersion(facts.rounds, generation, facts.is_done), state)


def saved_rounds(path: Path) -> int:
    """How many rounds a save has, or -1 if there is none that can be read."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return _facts_of(file.metadata() or {}, str(path)).rounds
    except (safetensors.SafetensorError, OSError, ValueError, LookupError):
        return -1


def _facts_of(metadata: dict[str, str], name: str) -> _Metadata:
    if "shoal_format" not in metadata:
        raise CheckpointError(f"{name} is not a shoal save. Move it, or choose another folder.")
    if metadata["shoal_format"] != FORMAT:
        raise CheckpointError(
            f"{name} has format {metadata['shoal_format']}, and this shoal reads format {FORMAT}. "
            "Upgrade shoal."
        )
    return decode(metadata["shoal"], _Metadata)


def _require_match(facts: _Metadata, name: str, call: int, identity: StateSignature) -> None:
    if facts.call != call:
        theirs, ours = f"call {facts.call} of the script", f"number {call}"
    elif facts.identity != identity:
        theirs, ours = facts.identity.contrast(identity)
    else:
        return
    raise CheckpointError(
        f"{name} was made with {theirs}, but this call has {ours}. "
        "Call it as before, or give checkpoint= a new folder."
    )


def _is_portable(dtype: np.dtype[Any]) -> bool:
    """Other types are stored as their bytes, since safetensors cannot hand them to NumPy."""
    return dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype.name != BFLOAT16


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _checksum(facts: bytes, arrays: list[Array]) -> str:
    crc = zlib.crc32(facts)
    for array in arrays:
        crc = zlib.crc32(_bytes_of(array).data, crc)
    return f"{crc:08x}"
