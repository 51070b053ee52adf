"""A stand-in for the `pynvml` module, by which shoal's processes find GPUs on any machine."""

import json
import os

UUIDS = [f"GPU-{letter * 8}-0000-1111-2222-333333333333" for letter in "abcd"]

_MODULE = """
import json, pathlib, types

class NVMLError(Exception):
    pass

def nvmlInit():
    if not UUIDS:
        raise NVMLError("no driver")

def nvmlShutdown():
    pass

def nvmlDeviceGetCount():
    return len(UUIDS)

def nvmlDeviceGetHandleByIndex(index):
    if index in BROKEN:
        raise NVMLError("the GPU is lost")
    return index

def nvmlDeviceGetUUID(handle):
    return UUIDS[handle]

def nvmlDeviceGetMigMode(handle):
    if handle not in SPLIT:
        raise NVMLError("not supported")
    return [1, 1]

def _load(handle):
    path = pathlib.Path(__file__).with_name(f"load-{handle}.json")
    load = json.loads(path.read_text()) if path.exists() else {"percent": 0, "memory": 0}
    if load["percent"] is None:
        raise NVMLError("the GPU is lost")
    return load

def nvmlDeviceGetUtilizationRates(handle):
    return types.SimpleNamespace(gpu=_load(handle)["percent"])

def nvmlDeviceGetMemoryInfo(handle):
    return types.SimpleNamespace(used=_load(handle)["memory"], total=80 << 30)
"""


def source(count=4, split=(), broken=()):
    """Return the module's text. MIG is on for the GPUs in `split`. With no GPU, NVML is absent."""
    return f"UUIDS, SPLIT, BROKEN = {UUIDS[:count]}, {split}, {broken}\n{_MODULE}"


def set_load(directory, gpu, percent, memory=0):
    """Make a GPU of `with_gpus(directory)` this busy and full. With None, it stops answering."""
    (draft := directory / "nvml" / "draft").write_text(
        json.dumps({"percent": percent, "memory": memory})
    )
    draft.replace(draft.with_name(f"load-{gpu}.json"))


def with_gpus(directory, **machine):
    """Write the module under `directory`, and return the variables that make Python import it."""
    (path := directory / "nvml").mkdir()
    (path / "pynvml.py").write_text(source(**machine))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(path), os.getenv("PYTHONPATH")]))}
