"""GPU memory, streams and copies, implemented with PyTorch."""

from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from shoal.collective.dtypes import dtype_named
from shoal.collective.transport.base import Array
from shoal.device.memory import DeviceEvent, DeviceStream


class _TorchStream:
    """A CUDA stream of PyTorch's, with asynchronous copies to and from pinned memory."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def record(self) -> DeviceEvent:
        event: DeviceEvent = self._stream.record_event()
        return event

    def wait(self, event: DeviceEvent) -> None:
        self._stream.wait_event(event)

    def download(self, source: torch.Tensor, target: Array) -> None:
        with torch.cuda.stream(self._stream):
            torch.from_numpy(target).copy_(source, non_blocking=True)

    def upload(self, source: Array, target: torch.Tensor) -> None:
        with torch.cuda.stream(self._stream):
            target.copy_(torch.from_numpy(source), non_blocking=True)


class TorchDevice:
    """One GPU's memory and streams, reached through PyTorch."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal

    def selected(self) -> Any:
        return torch.cuda.device(self._ordinal)

    def current_stream(self) -> DeviceStream:
        return _TorchStream(torch.cuda.current_stream())

    def new_stream(self) -> DeviceStream:
        return _TorchStream(torch.cuda.Stream())  # type: ignore[no-untyped-call]

    def pinned(self, nbytes: int) -> Array:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    def view(self, a: Any) -> tuple[torch.Tensor, np.dtype[Any], tuple[int, ...]]:
        if isinstance(a, torch.Tensor):
            if a.is_neg():  # DLPack would drop the sign
                raise BufferError("it has the negative bit set; use resolve_neg()")
            a = a.detach()
        tensor = from_dlpack(a)  # which, unlike an inference tensor, may be written in any mode
        return tensor, dtype_named(str(tensor.dtype).removeprefix("torch.")), tensor.stride()

    def empty(self, shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
        return like.new_empty(shape)

    def contiguous(self, a: torch.Tensor) -> torch.Tensor:
        return a.contiguous()

    def bytes_of(self, contiguous: torch.Tensor) -> torch.Tensor:
        # An axis of length 1 may have any stride, which `reshape` would keep and `view` refuse.
        return contiguous.as_strided([contiguous.numel()], [1]).view(torch.uint8)

    def assign(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source)
