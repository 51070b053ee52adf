"""Choosing the library (CuPy, PyTorch or NumPy) that copies an array, by its DLPack device."""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from shoal.device.memory import Device
from shoal.device.on_host import HostDevice
from shoal.errors import InvalidArgument

Library = Callable[[int], Device]

_CUDA, _CUDA_MANAGED = 2, 13  # DLPack's device types


def library_for(a: Any, ordinal: int) -> Library:
    try:
        kind, index = a.__dlpack_device__()
    except (AttributeError, TypeError, ValueError, BufferError):
        return HostDevice  # the argument check reports it if this is no array
    if kind not in (_CUDA, _CUDA_MANAGED):
        return HostDevice
    if kind == _CUDA and index != ordinal:
        raise InvalidArgument(
            f"this array is on GPU {index}, but the communicator is for GPU {ordinal}. "
            f"Move the array, or use DeviceCommunicator({index}, ...)."
        )
    return gpu_library(a)


def gpu_library(a: Any) -> Library:
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it
    is_tensor = torch is not None and isinstance(a, torch.Tensor)
    if not is_tensor and find_spec("cupy"):
        from shoal.device.on_cupy import CupyDevice

        return CupyDevice
    if is_tensor or find_spec("torch"):
        from shoal.device.on_torch import TorchDevice

        return TorchDevice
    raise InvalidArgument(
        f"this {type(a).__name__} is on a GPU, and copying it needs CuPy or PyTorch. Install one."
    )
