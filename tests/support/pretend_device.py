"""A torch device named "pretend", which computes on the CPU and counts its copies to the host.

Importing this makes it torch's accelerator for the whole process, so only scripts may import it.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
DEVICE = torch.device("pretend", 0)
aten = torch.ops.aten
downloads = []  # the bytes of each copy to the host


class Pretend(torch.Tensor):
    """A tensor on the pretend device, whose numbers are in `memory`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, memory):
        layout = {"strides": memory.stride(), "storage_offset": memory.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, memory.shape, **layout, dtype=memory.dtype, device=DEVICE
        )
        tensor.memory = memory
        return tensor

    def untyped_storage(self):
        return self.memory.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        options = dict(options or {})
        tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
        stays = options.get("device") is None or options["device"].type == "pretend"
        if function is aten.copy_.default:
            stays = isinstance(arguments[0], cls)
        elif any(not isinstance(x, cls) and x.dim() for x in tensors):
            raise RuntimeError(f"{function} was given tensors on two devices")
        if function in (aten.copy_.default, aten._to_copy.default) and not stays:
            downloads.append(tensors[-1].nbytes)
        if stays and "device" in options:
            options["device"] = "cpu"
        result = function(*on_host(arguments), **on_host(options))
        given = {id(x.memory): x for x in tensors if isinstance(x, cls)}
        wrap = (lambda x: given[id(x)] if id(x) in given else cls(x)) if stays else (lambda x: x)
        return tree_map_only(torch.Tensor, wrap, result)


def on_host(value):
    return tree_map_only(Pretend, lambda tensor: tensor.memory, value)


@torch.library.impl("aten::empty.memory_format", "PrivateUse1")
def _empty(size, dtype=None, memory_format=None, **_):
    return Pretend(torch.empty(size, dtype=dtype, memory_format=memory_format))


@torch.library.impl("aten::empty_strided", "PrivateUse1")
def _empty_strided(size, stride, dtype=None, **_):
    return Pretend(torch.empty_strided(size, stride, dtype=dtype))


class DirectBackend:
    """A Gloo backend that reads and writes the pretend device's memory, as NCCL does a GPU's."""

    def __init__(self, gloo):
        self._gloo = gloo

    def eager_connect_single_device(self, device):
        assert device == DEVICE

    def __getattr__(self, name):
        return lambda *arguments: getattr(self._gloo, name)(*on_host(arguments))
