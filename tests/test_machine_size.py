"""The machine's size under the limits of made-up cgroup trees."""

import os

import psutil
import pytest

from shoal.util.machine_size import usable_cpus, usable_memory

HOST = len(os.sched_getaffinity(0)), psutil.virtual_memory().total
V2 = "1 0 0:1 {root} TREE/v2 rw shared:4 - cgroup2 cgroup2 rw"
V1 = (
    "1 0 0:1 {root} TREE/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "2 0 0:2 {root} TREE/memory rw - cgroup cgroup rw,memory"
)
CASES = {
    "an ancestor's limits": (
        "0::/a/b",
        V2.format(root="/"),
        {"v2/a/cpu.max": "50000 100000", "v2/a/b/cpu.max": "max 100000"}
        | {"v2/a/memory.max": 4096, "v2/a/b/memory.max": 8192, "v2/other/memory.max": 1},
        (0.5, 4096),
    ),
    "a cgroup namespace": (
        "0::/",
        V2.format(root="/"),
        {"v2/cpu.max": "25000 100000", "v2/memory.max": "max"},
        (0.25, HOST[1]),
    ),
    "version 1 in a container": (
        "3:cpu,cpuacct:/docker/x/job\n2:memory:/docker/x/job\n1:cpuset:/\n0::/",
        V1.format(root="/docker/x"),
        {"cpu/job/cpu.cfs_quota_us": 75000, "cpu/job/cpu.cfs_period_us": 100000}
        | {"memory/memory.limit_in_bytes": 4096},
        (0.75, 4096),
    ),
    "version 1 without limits": (
        "3:cpu,cpuacct:/\n2:memory:/",
        V1.format(root="/"),
        {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}
        | {"memory/memory.limit_in_bytes": 9223372036854771712},
        HOST,
    ),
    "limits above the host's": ("0::/", V2.format(root="/"), {"v2/cpu.max": "99999999 1"}, HOST),
    "no cgroups": ("", "", {}, HOST),
}


@pytest.mark.parametrize("case", CASES)
def test_the_size_is_the_least_of_the_host_and_its_cgroups(tmp_path, case):
    groups, mounts, files, size = CASES[case]
    tree = tmp_path / "a tree"
    mounts = mounts.replace("TREE", str(tree).replace(" ", r"\040"))
    for name, text in (files | {"cgroup": groups, "mountinfo": mounts}).items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(str(text))
    assert (usable_cpus(tree), usable_memory(tree)) == size
