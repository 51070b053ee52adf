"""Which GPUs a CUDA_VISIBLE_DEVICES list allows, and under which names."""

import sys
from types import ModuleType

import pytest
from support.stand_in_gpus import UUIDS, source

from shoal.errors import Unavailable
from shoal.node.gpus import MachineGpus

A, B, C, D = UUIDS


@pytest.fixture
def machine(monkeypatch):
    def make(visible, **cards):
        exec(source(**cards), vars(module := ModuleType("pynvml")))
        monkeypatch.setitem(sys.modules, "pynvml", module)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return MachineGpus()

    return make


@pytest.mark.parametrize(
    ("visible", "cards", "names"),
    [
        (None, {}, UUIDS),
        ("", {}, []),
        ("3, 1", {}, [D, B]),
        ("0,-1,1", {}, [A]),
        ("2,3,4,0", {}, [C, D]),
        ("NoDevFiles", {}, []),
        (f"1,1,01,{B},GPU-BBB,2", {}, [B, C]),
        ("GPU-c,GPU-f,0", {}, [C]),
        ("GPU-", {}, []),
        (None, {"broken": (1,)}, [A, C, D]),
        (None, {"split": (0, 2)}, [B, D]),
        ("0,MIG-1,MIG-12", {"split": (0,)}, ["MIG-1", "MIG-12"]),
        ("2,3,02,12", {"count": 0}, ["2", "3", "12"]),
        (f"{A},GPU-aa,{B},0", {"count": 0}, [A, B]),
    ],
)
def test_each_allowed_gpu_has_one_name(machine, visible, cards, names):
    assert machine(visible, **cards).names == names


def test_rays_ids_become_uuids_or_stay_where_nvml_is_absent(machine):
    assert machine("2,GPU-d").granted(["GPU-d", "2"]) == [D, C]
    assert machine(None, count=0).granted(["1"]) == ["1"]


@pytest.mark.parametrize(
    ("visible", "cards", "words"),
    [
        ("1,GPU-b", {}, "names a GPU twice"),
        ("2,3", {}, "allows 2 GPUs"),
        (None, {"count": 1}, "has 1 GPU"),
        (None, {"split": (1,)}, "MIG is on"),
    ],
)
def test_a_gpu_that_ray_should_not_have_granted_is_refused(machine, visible, cards, words):
    with pytest.raises(Unavailable, match=words):
        machine(visible, **cards).granted(["1"])
