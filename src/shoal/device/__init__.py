"""Collectives on GPU arrays, staged through host memory and a host communicator.

`memory` defines the interface of a device, and `on_cupy`, `on_torch` and `on_host` implement it. A
`Pipeline` moves chunks through pinned buffers, a `ChunkedCall` splits a collective into chunks, and
a `DeviceCommunicator` checks arguments. Only `on_cupy` and `on_torch` touch a GPU.
"""

from shoal.device.communicator import DeviceCommunicator

__all__ = ["DeviceCommunicator"]
