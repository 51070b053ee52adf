"""What a forward pass can change in a model: buffers, extra state, and train or eval mode."""

from typing import Any

import torch
from torch import nn

from shoal.torch.trainer.state_dict import from_plain, pack, to_plain

_EXTRA = "_extra_state"


class Buffers:
    """Keeps a copy of them as of the last finished step, and puts the model back to it."""

    def __init__(self, model: nn.Module) -> None:
        self._modes = [(module, module.training) for module in model.modules()]
        self._slots: dict[str, tuple[nn.Module, str]] = {}
        self._extras: dict[str, nn.Module] = {}
        for path, module in model.named_modules():
            prefix = f"{path}." if path else ""
            # A TorchScript module's `_buffers` is no dict, and its `get_extra_state` only raises.
            self._slots |= {prefix + name: (module, name) for name, _ in module._buffers.items()}
            is_scripted = isinstance(module, torch.jit.ScriptModule)
            if not is_scripted and type(module).get_extra_state is not nn.Module.get_extra_state:
                self._extras[prefix + _EXTRA] = module
        self._homes = {path: self._live(path) for path in self._slots}
        self._kept: dict[str, torch.Tensor | None] = dict.fromkeys(self._slots)
        self._kept_extras: dict[str, Any] = {}
        self.keep()

    def keep(self) -> None:
        """Take what the model has now as the state to go back to."""
        for path in self._changed():
            live = self._homes[path] = self._live(path)
            self._kept[path] = None if live is None else live.detach().clone()
        self._kept_extras = self._copy_extras()

    def kept(self) -> dict[str, Any]:
        """As plain values. This does not look at the model, so a forward pass may be running."""
        return {**to_plain(self._kept, "the model's buffers"), **self._kept_extras}

    def changes(self) -> dict[str, Any]:
        """Plain copies of what differs from the kept state. Constant buffers never travel."""
        changed = {path: self._live(path) for path in self._changed()}
        return _copy(changed) | self._copy_extras()

    def write(self, plain: dict[str, Any]) -> None:
        """Put the result of `kept` or of `changes` into the model."""
        for path, value in plain.items():
            if (module := self._extras.get(path)) is not None:
                module.set_extra_state(from_plain(value, module.get_extra_state()))
            elif path in self._slots:
                self._put(path, from_plain(value, self._neighbour(path)))

    def restore(self) -> None:
        for path in self._changed():
            self._put(path, self._kept[path])
        self.write(self._kept_extras)
        for module, is_training in self._modes:  # parents first, as `train` reaches the children
            if module.training != is_training:
                module.train(is_training)

    def _changed(self) -> list[str]:
        # Version counters will not do: batch normalisation writes without raising them.
        return [
            path
            for path, home in self._homes.items()
            if self._live(path) is not home or not _is_same(home, self._kept[path])
        ]

    def _live(self, path: str) -> torch.Tensor | None:
        module, name = self._slots[path]
        return module._buffers[name] if name in module._buffers else None  # noqa: SIM401

    def _neighbour(self, path: str) -> torch.Tensor | None:
        """A tensor on the device where this buffer belongs."""
        home = self._homes[path]
        return next(self._slots[path][0].parameters(), None) if home is None else home

    def _put(self, path: str, value: torch.Tensor | None) -> None:
        """Into the buffer's own tensor where it fits, since others may hold that too.

        One that a forward pass put in its place is left alone: it may be the partition's data.
        """
        home = self._homes[path]
        if not _is_same(home, value):
            if home is None or value is None or not _fits(value, home):
                home = self._homes[path] = None if value is None else value.clone()
            else:
                home.detach().copy_(value)
        module, name = self._slots[path]
        module._buffers[name] = home

    def _copy_extras(self) -> dict[str, Any]:
        return _copy({path: module.get_extra_state() for path, module in self._extras.items()})


def _copy(values: dict[str, Any]) -> dict[str, Any]:
    what = "the model's state"
    return pack(to_plain(values, what), what).unpack(writable=True) if values else {}


def _fits(value: torch.Tensor, home: torch.Tensor) -> bool:
    # An expanded tensor has a stride of 0, and cannot be written to.
    return _is_alike(value, home) and home.layout == torch.strided and 0 not in home.stride()


def _is_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.shape, a.dtype, a.layout, a.device) == (b.shape, b.dtype, b.layout, b.device)


def _is_same(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
    """Bit for bit, so that a NaN equals itself and 0.0 differs from -0.0."""
    if a is None or b is None:
        return a is b
    if not _is_alike(a, b):
        return False
    if a.layout != torch.strided:
        a, b = a.to_sparse(), b.to_sparse()
        return _is_same(a._indices(), b._indices()) and _is_same(a._values(), b._values())
    return torch.equal(_bits(a), _bits(b))


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().contiguous()
    raw = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)
    is_words = len(raw) and len(raw) % 8 == 0 and raw.storage_offset() % 8 == 0
    return raw.view(torch.int64) if is_words else raw
