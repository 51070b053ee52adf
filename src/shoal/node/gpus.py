"""The NVIDIA GPUs that this process may hand out, each under one name.

The name is the UUID, since CUDA's numbers depend on each process's CUDA_DEVICE_ORDER. Only where
NVML finds no GPU is it the entry of CUDA_VISIBLE_DEVICES, or a number.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from shoal.errors import Unavailable
from shoal.protocol.environment import VISIBLE_GPUS
from shoal.util.units import counted


class _Card(NamedTuple):
    """A GPU as NVML reports it. `uuid` is empty if it does not answer."""

    uuid: str
    is_split: bool = False  # MIG is on, so a process cannot use it whole


class MachineGpus:
    """This machine's GPUs, as far as CUDA_VISIBLE_DEVICES allows them.

    Attributes:
        names: The GPUs that may be handed out, each once.
        is_known: False if there is no list and NVML finds nothing. Any number then names a GPU.
        has_repeats: Whether the list names some GPU twice.
    """

    def __init__(self) -> None:
        self._cards = _installed()
        self._list = os.environ.get(VISIBLE_GPUS)
        self.is_known = bool(self._cards) or self._list is not None
        listed = [card.uuid for card in self._cards] if self._list is None else self._listed()
        listed = [name for name in listed if name]
        self._split = {card.uuid for card in self._cards if card.is_split}.intersection(listed)
        self.names = [name for name in dict.fromkeys(listed) if name not in self._split]
        self.has_repeats = len(set(listed)) < len(listed)

    def identify(self, entry: str) -> str | None:
        """Return the name of the GPU that a number or the start of a UUID means, or None.

        Numbers are those of `nvidia-smi`.
        """
        if entry.isdecimal() and len(entry) < 10:
            if not self._cards:
                return str(int(entry))
            return self._cards[int(entry)].uuid if int(entry) < len(self._cards) else None
        if entry.startswith("GPU-") and self._cards:
            matches = [c.uuid for c in self._cards if c.uuid.lower().startswith(entry.lower())]
            return matches[0] if len(matches) == 1 else None
        return entry if entry.startswith(("GPU-", "MIG-")) else None

    def at_index(self, index: int) -> str:
        """Return the name of the GPU at this place in the list, counting repeated entries."""
        entry = dict(enumerate(self._entries())).get(index, str(index))
        return self.identify(entry) or entry

    def describe(self) -> str:
        """Return a clause that says how many GPUs there are, and what limits them."""
        count = counted(len(self.names), "GPU")
        text = f"this machine has {count}"
        if self._list is not None:
            text = f"{VISIBLE_GPUS}={self._list} allows {count}"
        if self._split:
            text += f", not counting {len(self._split)} on which MIG is on, which is unsupported"
        return text

    def mig_warning(self) -> str | None:
        """Return what an admin must know if MIG is in use, or else None."""
        if self._split:
            return (
                f"MIG is on for {', '.join(sorted(self._split))}. shoal does not support MIG, and "
                "gives jobs no such GPU. Turn it off with: nvidia-smi -mig 0"
            )
        if any(name.startswith("MIG-") for name in self.names):
            return (
                f"{VISIBLE_GPUS} lists MIG instances, which shoal does not support. It hands them "
                "out as GPUs, but a process may see only one, so gangs and --gpus 2 may fail."
            )
        return None

    def granted(self, entries: Sequence[int | str]) -> list[str]:
        """Return the names of GPUs that Ray granted. Raises Unavailable if one may not be used."""
        if self.has_repeats:
            raise Unavailable(
                f"its node's {VISIBLE_GPUS}={self._list} names a GPU twice, so two workers could "
                "get the same one. Start Ray there with each GPU listed once"
            )
        names = [
            self.at_index(entry) if isinstance(entry, int) else self.identify(entry) or entry
            for entry in entries
        ]
        for name in names:
            if self.is_known and name not in self.names:
                raise Unavailable(
                    f"it was granted GPU {name}, but on its node {self.describe()}. "
                    f"Start Ray there with only those, in {VISIBLE_GPUS} and --num-gpus"
                )
        return names

    def _entries(self) -> list[str]:
        return (self._list or "").replace(",", " ").split()

    def _listed(self) -> list[str]:
        """Return the name for each entry of the list.

        As in CUDA, the list ends at the first entry that is no GPU, such as -1 or NoDevFiles.
        """
        names: list[str] = []
        for entry in self._entries():
            name = self.identify(entry)
            # Without NVML, nothing tells whether a number and a UUID are the same GPU.
            if name is None or (names and name.isdecimal() != names[0].isdecimal()):
                break
            names.append(next((known for known in names if _is_same(name, known)), name))
        return names


def _is_same(first: str, second: str) -> bool:
    """Return whether two names are equal, or are one UUID written to different lengths."""
    shorter, longer = sorted([first.lower(), second.lower()], key=len)
    return shorter == longer or (shorter.startswith("gpu-") and longer.startswith(shorter))


def _installed() -> list[_Card]:
    """Return the GPUs that NVML finds, in the order of `nvidia-smi`."""
    import pynvml  # slow to load, and most jobs never ask

    try:
        pynvml.nvmlInit()
        try:
            return [_card(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []


def _card(nvml: Any, index: int) -> _Card:
    card = _Card("")
    with suppress(nvml.NVMLError):  # most GPUs have no MIG mode, and a broken one has no handle
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        card = _Card(os.fsdecode(nvml.nvmlDeviceGetUUID(handle)))
        card = _Card(card.uuid, is_split=bool(nvml.nvmlDeviceGetMigMode(handle)[0]))
    return card
