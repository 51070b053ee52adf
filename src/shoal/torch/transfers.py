"""Tensor copies between a GPU and host memory. Each is complete when it returns."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch


def on_gpu_of(tensor: torch.Tensor) -> AbstractContextManager[object]:
    """Return a context in which this thread has selected `tensor`'s GPU, if it is on one.

    A new thread starts on GPU 0, where a CUDA call would open a context of hundreds of MiB.
    """
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a CPU tensor as it is, or a host copy made after the current stream's queued work."""
    tensor = tensor.detach()
    if not tensor.is_cuda:
        return tensor.cpu()
    with on_gpu_of(tensor):
        # torch reuses pinned memory, where `cpu()` would fault in new pages every time.
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return host.copy_(tensor)


def from_host(target: torch.Tensor, host: torch.Tensor) -> None:
    """Copy `host` into `target`, from any thread.

    Work that was queued for `target` must be finished, as it is after `to_host`.
    """
    with on_gpu_of(target), torch.inference_mode():  # the one mode that may write any tensor
        if not target.is_cuda:
            target.detach().copy_(host)
            return
        stream = _upload_stream(target.device)
        with torch.cuda.stream(stream):
            target.detach().copy_(host, non_blocking=True)
        stream.synchronize()  # even a blocking copy leaves a kernel queued for a strided target


@cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the CUDA stream for copies to `device`.

    On a thread's default stream, a copy would wait for all that the script has queued there.
    """
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
