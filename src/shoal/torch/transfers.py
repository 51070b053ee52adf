"""Copies between a GPU and host memory. Each is complete when it returns."""

from functools import cache

import torch


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A dense CPU tensor as it is, or else a copy that follows the current stream's work."""
    tensor = tensor.detach()
    if not tensor.is_cuda:
        return tensor.cpu()
    # torch reuses pinned memory, where `cpu()` would fault in new pages every time.
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return host.copy_(tensor)


def from_host(target: torch.Tensor, host: torch.Tensor) -> None:
    """From any thread. Whatever was queued for `target` must be done, as after `to_host`."""
    with torch.inference_mode():  # the one mode in which any tensor may be written
        if not target.is_cuda:
            target.detach().copy_(host)
            return
        stream = _upload_stream(target.device)
        with torch.cuda.stream(stream):
            target.detach().copy_(host, non_blocking=True)
        stream.synchronize()  # even a blocking copy leaves a kernel queued for a strided target


@cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    """On a thread's default stream, a copy would wait for all that the script has queued there."""
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
