"""The collectives of a host communicator, for arrays on a GPU.

From the bottom up: `memory` says what a device must offer, and `on_cupy`, `on_torch` and `on_host`
offer it; a `Pipeline` moves chunks through pinned buffers; `Chunks` cuts each collective into them;
a `DeviceCommunicator` checks arguments. Only `on_cupy` and `on_torch` touch a GPU.
"""

from shoal.device.communicator import DeviceCommunicator

__all__ = ["DeviceCommunicator"]
