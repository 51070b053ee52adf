"""What needs no real cgroup: refusals, the values of limits, and the reasons for an exit.

Plain directories stand in for cgroups. `inside_guest.py` has the kernel's side.
"""

import asyncio
import sys
import types

import pytest
from support import stand_in_gpus
from support.cluster import cluster_up

from shoal.errors import Unavailable
from shoal.node.cgroups import devices, subtree
from shoal.node.cgroups.cgroup import Cgroup
from shoal.node.cgroups.node_cgroups import open_cgroups, with_devices
from shoal.node.cgroups.worker_cgroup import WorkerCgroup, settings
from shoal.protocol.inheritance import inheritable
from shoal.protocol.messages import Launch
from shoal.records.jobs import Exit, WorkerId


def launch(**limits):
    return Launch(
        worker=WorkerId("1", 0, 0), command=("true",), directory="/", environment={}, **limits
    )


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("", ""),
        ("off", ""),
        ("yes", "Set it to systemd, off or a cgroup's path"),
        ("{mount}", "is the root of all cgroups"),
        ("{mount}/bare/..", "is the root of all cgroups"),
        ("{mount}/new", "the memory controller is missing"),
        ("{mount}/bare", "the memory controller is missing"),
        ("{mount}/no/parent", "is not a cgroup of version 2"),
        ("{mount}/../new", "is not a cgroup of version 2"),
    ],
)
def test_a_subtree_that_cannot_be_used_is_left_as_it_is(tmp_path, monkeypatch, setting, reason):
    mount = tmp_path / "cgroup"
    (mount / "bare").mkdir(parents=True)
    for name in ("cgroup.controllers", "bare/cgroup.controllers", "bare/cgroup.type"):
        (mount / name).write_text("cpu\n")
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(subtree, "MOUNT", mount)
    monkeypatch.setenv("SHOAL_CGROUP", setting.format(mount=mount))
    cgroups, limits = open_cgroups(tmp_path / "node")
    assert (cgroups, limits.method, limits.enforced) == (None, "watching", ())
    assert reason in limits.reason if reason else limits.reason == ""
    assert sorted(tmp_path.rglob("*")) == before


def test_a_node_without_cgroups_says_why_and_runs_jobs(tmp_path):
    with cluster_up(tmp_path, env={"SHOAL_CGROUP": tmp_path}) as cluster:
        assert cluster.wait(cluster.submit("true", memory="64MiB")).state == "succeeded"
        shown = cluster.ok("nodes")
    assert "watching" in shown
    assert "is not a cgroup of version 2" in shown


def test_with_nothing_set_up_the_table_of_nodes_stands_alone(tmp_path):
    with cluster_up(tmp_path) as cluster:
        shown = cluster.shoal("nodes")
    _, node = shown.stdout.splitlines()
    assert (node.split()[-1], shown.stderr) == ("watching", "")


def test_a_shoal_started_inside_a_job_does_not_move_out_of_its_cgroup():
    assert inheritable({"SHOAL_CGROUP": "systemd", "LANG": "C"}) == {"LANG": "C"}


@pytest.mark.parametrize(
    ("cpus", "quota", "weight", "processes"),
    [
        (0, None, 1, 4096),
        (0.001, "1000 100000", 1, 4096),
        (2.5, "250000 100000", 80, 4096),
        (5000, "500000000 100000", 10_000, 1 << 22),
    ],
)
def test_limits_stay_within_what_the_kernel_accepts(cpus, quota, weight, processes):
    values = settings(launch(cpu_limit=cpus), None)
    assert values.pop("cpu.max", None) == quota
    assert values == {"cpu.weight": weight, "pids.max": processes}


@pytest.mark.parametrize(
    ("memory", "refused_forks", "ending", "shown"),
    [
        ("oom 1 oom_kill 1", 0, Exit(code=0), "over its limit of 1"),
        ("oom 0 oom_kill 1", 0, Exit(signal=9), "its node ran out of memory"),
        ("oom 1 oom_kill 0", 0, Exit(code=3), "exited with code 3"),
        ("", 2, Exit(code=3), "exited with code 3 after it reached its limit of 40 processes"),
        ("", 2, Exit(code=0), "exited with code 0"),
    ],
)
def test_an_exit_names_the_limit_that_caused_it(tmp_path, memory, refused_forks, ending, shown):
    files = {"memory.events": memory, "pids.events": f"max {refused_forks}", "pids.max": "40"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    explained = WorkerCgroup(Cgroup(tmp_path), 1 << 30).explain(ending)
    assert shown in str(explained)
    assert explained.out_of_memory == ("oom_kill 1" in memory)
    assert (explained == ending) == shown.endswith(f"code {ending.code}")


@pytest.fixture
def gpus(monkeypatch):
    """Four GPUs whose minor numbers run backwards, of which the first is broken."""
    nvml = types.ModuleType("pynvml")
    exec(stand_in_gpus.source(broken=(0,)), vars(nvml))
    nvml.nvmlDeviceGetMinorNumber = [3, 2, 1, 0].__getitem__
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_rays_numbers_become_names_before_the_cgroup_hides_other_gpus(gpus):
    named, minors = asyncio.run(with_devices(launch(gpus=(3,))))
    assert (named.gpus, named.gpus_are_named, minors) == ((stand_in_gpus.UUIDS[3],), True, [0])


def test_a_gpus_device_is_found_by_its_uuid_though_another_gpu_is_broken(gpus):
    assert devices.minors_of(stand_in_gpus.UUIDS[1:3]) == [2, 1]
    with pytest.raises(Unavailable, match="does not know the device of GPU GPU-aaaa"):
        devices.minors_of(stand_in_gpus.UUIDS[:2])
