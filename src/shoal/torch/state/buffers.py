"""Tracks what a forward pass can change in a model: buffers, extra state and train/eval mode."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from shoal.torch.state.state_dict import from_plain, pack, to_plain

_EXTRA = "_extra_state"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes
_SMALL = 4096  # elements of a tensor that is not worth viewing as whole words


class Buffers:
    """A copy of a model's buffers, extra state and modes, to which it can be rolled back."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self._slots: dict[str, tuple[nn.Module, str]] = {}
        self._extras: dict[str, nn.Module] = {}
        for path, module in model.named_modules():
            prefix = f"{path}." if path else ""
            # A TorchScript module's `_buffers` is no dict, and its `get_extra_state` only raises.
            self._slots |= {prefix + name: (module, name) for name, _ in module._buffers.items()}
            is_scripted = isinstance(module, torch.jit.ScriptModule)
            if not is_scripted and type(module).get_extra_state is not nn.Module.get_extra_state:
                self._extras[prefix + _EXTRA] = module
        self._originals = {path: self._live(path) for path in self._slots}
        self._committed: dict[str, torch.Tensor | None] = dict.fromkeys(self._slots)
        self._committed_extras: dict[str, Any] = {}
        self.commit()

    def commit(self) -> None:
        """Record the model's buffers, extra state and modes as those that `restore` returns to."""
        self._modes = [(module, module.training) for module in self._modules]
        for path in self._changed():
            live = self._originals[path] = self._live(path)
            self._committed[path] = None if live is None else live.detach().clone()
        self._committed_extras = self._copy_extras()

    def capture(self) -> Callable[[], dict[str, Any]]:
        """Commit, and return a function that gives the buffers and extra state as they are now.

        That function is safe while a forward pass is running.
        """
        self.commit()
        buffers, extras = dict(self._committed), self._committed_extras
        return lambda: {**to_plain(buffers, "the model's buffers"), **extras}

    def changes(self) -> dict[str, Any]:
        """Return plain copies of the extra state, and of the buffers changed since `commit`."""
        changed = {path: self._live(path) for path in self._changed()}
        return _copy(changed) | self._copy_extras()

    def write(self, plain: dict[str, Any]) -> None:
        """Write the result of `capture` or of `changes` into the model."""
        for path, value in plain.items():
            if (module := self._extras.get(path)) is not None:
                module.set_extra_state(from_plain(value, module.get_extra_state()))
            elif path in self._slots:
                self._put(path, from_plain(value, self._device_hint(path)))

    def restore(self) -> None:
        """Roll the model's buffers, extra state and modes back to the last `commit`."""
        for path, committed in self._committed.items():
            self._put(path, committed)
        self.write(self._committed_extras)
        set_modes(self._modes)

    def _changed(self) -> list[str]:
        # Version counters will not do: batch normalisation writes without raising them.
        return [
            path
            for path, original in self._originals.items()
            if self._live(path) is not original or not _is_same(original, self._committed[path])
        ]

    def _live(self, path: str) -> torch.Tensor | None:
        module, name = self._slots[path]
        return module._buffers[name] if name in module._buffers else None  # noqa: SIM401

    def _device_hint(self, path: str) -> torch.Tensor | None:
        """Return a tensor on the device where the buffer at `path` belongs."""
        original = self._originals[path]
        return next(self._slots[path][0].parameters(), None) if original is None else original

    def _put(self, path: str, value: torch.Tensor | None) -> None:
        """Set a buffer, in its original tensor if the value fits, since others may refer to that.

        A tensor that a forward pass put in its place is not written to: it may be the partition's
        data.
        """
        original = self._originals[path]
        if not _is_same(original, value):
            if original is None or value is None or not _fits(value, original):
                original = self._originals[path] = None if value is None else value.clone()
            else:
                original.detach().copy_(value)
        if self._live(path) is not original:
            module, name = self._slots[path]
            module._buffers[name] = original

    def _copy_extras(self) -> dict[str, Any]:
        return _copy({path: module.get_extra_state() for path, module in self._extras.items()})


def set_modes(modes: Iterable[tuple[nn.Module, bool]]) -> None:
    """Put modules in train or eval mode. Parents come first, as `train` reaches the children."""
    for module, is_training in modes:
        if module.training != is_training:
            module.train(is_training)


def _copy(values: dict[str, Any]) -> dict[str, Any]:
    what = "the model's state"
    return pack(to_plain(values, what), what).unpack(writable=True) if values else {}


def _fits(value: torch.Tensor, original: torch.Tensor) -> bool:
    # An expanded tensor has a stride of 0, and cannot be written to.
    return (
        _is_alike(value, original)
        and original.layout == torch.strided
        and 0 not in original.stride()
    )


def _is_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.shape, a.dtype, a.layout, a.device) == (b.shape, b.dtype, b.layout, b.device)


def _is_same(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
    """Compare two tensors bitwise, so that a NaN equals itself and 0.0 differs from -0.0."""
    if a is None or b is None:
        return a is b
    if not _is_alike(a, b):
        return False
    if a.layout != torch.strided:
        a, b = a.to_sparse(), b.to_sparse()
        return _is_same(a._indices(), b._indices()) and _is_same(a._values(), b._values())
    return torch.equal(_bits(a), _bits(b))


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor as integers."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    if tensor.numel() <= _SMALL and (integers := _INTEGERS.get(tensor.itemsize)):
        return tensor if tensor.dtype is integers else tensor.view(integers)
    flat = tensor.detach().contiguous()
    raw = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)
    is_words = len(raw) and len(raw) % 8 == 0 and raw.storage_offset() % 8 == 0
    return raw.view(torch.int64) if is_words else raw
