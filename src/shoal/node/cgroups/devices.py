"""Keeping a cgroup's processes off other workers' GPUs.

cgroup v2 has no file for this. The kernel asks a BPF program whenever a device is opened.
"""

import ctypes
import errno
import os
import platform
import struct
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from shoal.errors import Unavailable

# /dev/nvidiaN has this major number and the minor N. Every process needs those from 254 up,
# which are nvidia-modeset and nvidiactl.
_NVIDIA_MAJOR = 195
_FIRST_SHARED_MINOR = 254

# From linux/bpf.h.
_SYSCALL = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361, "s390x": 351}
_PROG_LOAD, _PROG_ATTACH = 5, 8
_PROG_TYPE_CGROUP_DEVICE, _CGROUP_DEVICE = 15, 6
_ALLOW_MULTI = 2  # the programs of the cgroups above still apply
_CHARACTER_DEVICE = 2
_LOAD_WORD, _AND, _MOVE, _EXIT = 0x61, 0x57, 0xB7, 0x95
_IF_EQUAL, _IF_AT_LEAST, _IF_UNEQUAL = 0x15, 0x35, 0x55


class _Instruction(ctypes.Structure):
    _fields_ = (
        ("code", ctypes.c_uint8),
        ("target", ctypes.c_uint8, 4),
        ("source", ctypes.c_uint8, 4),
        ("offset", ctypes.c_int16),
        ("value", ctypes.c_int32),
    )


def allow_only(cgroup: Path, minors: Collection[int]) -> None:
    """Deny a cgroup every GPU but those with these minor numbers. Only root may."""
    program, licence = _program(minors), ctypes.create_string_buffer(b"")
    addresses = ctypes.addressof(program), ctypes.addressof(licence)
    with ExitStack() as cleanup:
        loaded = _bpf(
            _PROG_LOAD, struct.pack("IIQQ", _PROG_TYPE_CGROUP_DEVICE, len(program), *addresses)
        )
        cleanup.callback(os.close, loaded)
        directory = os.open(cgroup, os.O_RDONLY | os.O_DIRECTORY)
        cleanup.callback(os.close, directory)
        _bpf(_PROG_ATTACH, struct.pack("IIII", directory, loaded, _CGROUP_DEVICE, _ALLOW_MULTI))


def minors_of(names: Sequence[str]) -> list[int]:
    """Return the minor numbers of GPUs' device files, which need not be `nvidia-smi`'s numbers."""
    if all(name.isdecimal() for name in names):  # GPUs have such names only without NVML
        return list(map(int, names))
    import pynvml  # slow to load, and most jobs never ask

    minors = {}
    with suppress(pynvml.NVMLError), ExitStack() as cleanup:
        pynvml.nvmlInit()
        cleanup.callback(pynvml.nvmlShutdown)
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # another GPU may be broken
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                uuid = os.fsdecode(pynvml.nvmlDeviceGetUUID(handle))
                minors[uuid] = pynvml.nvmlDeviceGetMinorNumber(handle)
    if unknown := [name for name in names if name not in minors]:
        raise Unavailable(f"NVML does not know the device of GPU {unknown[0]}. Check nvidia-smi")
    return [minors[name] for name in names]


def _program(minors: Collection[int]) -> "ctypes.Array[_Instruction]":
    """Return a program that answers 1 to allow. Register 1 points at the kind, major and minor."""
    steps = [
        _Instruction(_LOAD_WORD, target=2, source=1, offset=0),
        _Instruction(_AND, target=2, value=0xFFFF),  # the upper half is the kind of access
        _Instruction(_IF_UNEQUAL, target=2, value=_CHARACTER_DEVICE),
        _Instruction(_LOAD_WORD, target=2, source=1, offset=4),
        _Instruction(_IF_UNEQUAL, target=2, value=_NVIDIA_MAJOR),
        _Instruction(_LOAD_WORD, target=2, source=1, offset=8),
        _Instruction(_IF_AT_LEAST, target=2, value=_FIRST_SHARED_MINOR),
        *(_Instruction(_IF_EQUAL, target=2, value=minor) for minor in minors),
        _Instruction(_MOVE, target=0, value=0),
        _Instruction(_EXIT),
    ]
    for position, step in enumerate(steps):
        if step.code in (_IF_EQUAL, _IF_AT_LEAST, _IF_UNEQUAL):
            step.offset = len(steps) - position - 1  # every test jumps to the answer 1
    steps += [_Instruction(_MOVE, target=0, value=1), _Instruction(_EXIT)]
    return (_Instruction * len(steps))(*steps)


def _bpf(command: int, attributes: bytes) -> int:
    if (number := _SYSCALL.get(platform.machine())) is None:
        raise OSError(errno.ENOSYS, f"shoal cannot call bpf() on {platform.machine()}")
    result: int = ctypes.CDLL(None, use_errno=True).syscall(
        ctypes.c_long(number),
        ctypes.c_long(command),
        ctypes.create_string_buffer(attributes),
        ctypes.c_long(len(attributes)),
    )
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result
