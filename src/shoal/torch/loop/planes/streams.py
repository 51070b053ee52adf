"""The order of CUDA work between the thread that fills buckets and the one that sends them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import torch


def queued_work(device: torch.device) -> list[torch.cuda.Event]:
    """Return events for what this thread has queued on a device so far. A CPU has none."""
    if device.type != "cuda":
        return []
    return [torch.cuda.current_stream(device).record_event()]


@contextmanager
def side_stream(device: torch.device, after: Iterable[torch.cuda.Event]) -> Iterator[None]:
    """Queue the block's work behind these events, and beside the rest of the backward pass."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(stream := _stream_of(device)):
        for event in after:
            stream.wait_event(event)
        yield


@cache  # torch keeps freed memory for the stream that it came from
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
