"""What this machine has."""

import os


def count_gpus() -> int:
    """The NVIDIA GPUs that this process may use."""
    if (allowed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return sum(device != "-1" for device in allowed.replace(",", " ").split())
    import pynvml  # slow to load, and most jobs never ask

    try:
        pynvml.nvmlInit()
        try:
            return int(pynvml.nvmlDeviceGetCount())
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return 0
