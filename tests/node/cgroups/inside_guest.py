"""Limits that a real kernel enforces. `make test-cgroups` runs these as root in a QEMU guest.

They make cgroups, accounts, devices and units, so they refuse to run anywhere else.
"""

import os
import pwd
import re
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from support import stand_in_gpus
from support.cli import wait_until
from support.cluster import cluster_up, is_alive

import shoal

if not os.environ.get("SHOAL_TESTS_IN_GUEST"):
    pytest.skip("these run only under `make test-cgroups`", allow_module_level=True)

MOUNT = Path("/sys/fs/cgroup")
SUBTREE = MOUNT / "tests"
NODE = "[nodes.a]\ncpus = 8\nmemory = '4GiB'\n"
# The stand-in GPUs' minor numbers, which run against the order of their names.
MINORS = [3, 2, 1, 0]
HOG = "dd if=/dev/zero of=/dev/null bs=300M count=1"
OVER = "was killed for using memory over its limit of 64"
# With no driver, opening a device that is allowed finds "No such device or address".
OPEN_DEVICES = """
    for name in 0 1 2 3 ctl; do
        cat /dev/nvidia$name 2>&1 | grep -q 'not permitted' || printf '%s ' $name
    done > {}
"""
ESCAPE = "setsid env -i sh -c 'echo $$ > {0}.new; mv {0}.new {0}; exec sleep 900' & sleep 900"


def run(*command):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout.strip()


def cgroup_of(pid):
    return MOUNT / Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::/")


def counters(file):
    return {key: int(value) for key, value in map(str.split, file.read_text().splitlines())}


def open_directory():
    directory = Path(tempfile.mkdtemp(dir="/run"))
    directory.chmod(0o777)
    return directory


def escaped(cluster, name, **flags):
    """Start a job with a process that has left its session and environment, and return both."""
    job = cluster.submit(ESCAPE.format(name), **flags)
    wait_until((cluster.directory / name).exists)
    return job, int((cluster.directory / name).read_text())


def kill_at_once(processes):
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            process.send_signal(number)


@pytest.fixture(scope="module", autouse=True)
def machine():
    """Give the guest swap, the device files of four GPUs, and two accounts."""
    Path("/sys/block/zram0/disksize").write_text("1G")
    run("mkswap", "/dev/zram0")
    run("swapon", "/dev/zram0")
    for name, minor in [*enumerate(range(4)), ("ctl", 255)]:
        os.mknod(f"/dev/nvidia{name}", stat.S_IFCHR, os.makedev(195, minor))
        os.chmod(f"/dev/nvidia{name}", 0o666)
    run("useradd", "--create-home", "ana")
    run("useradd", "--system", "shoal")
    (MOUNT / "cgroup.subtree_control").write_text("+memory +cpu +pids")


class TestNamedSubtree:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls):
        directory = open_directory()
        env = stand_in_gpus.with_gpus(directory)
        with (directory / "nvml/pynvml.py").open("a") as module:
            module.write(f"\nnvmlDeviceGetMinorNumber = {MINORS}.__getitem__\n")
        env |= {"SHOAL_CGROUP": SUBTREE, "SHOAL_MAX_PROCESSES": 40}
        with cluster_up(directory, NODE + "gpus = 4\n", env=env) as cluster:
            wait_until(lambda: cluster.client.nodes()[0].state == "up")
            yield cluster

    def test_nodes_says_what_is_in_force(self, cluster):
        assert cluster.json("nodes")[0]["limits"] == {
            "method": "cgroups",
            "enforced": ["memory", "cpus", "processes", "gpus"],
            "reason": "",
        }
        assert "cgroups" in cluster.ok("nodes")

    def test_a_job_past_its_memory_fails_alone_though_there_is_swap(self, cluster):
        neighbour = cluster.submit("until [ -e go ]; do sleep 0.5; done", memory="64MiB")
        cluster.await_running(neighbour)
        status = cluster.wait(cluster.submit(f"echo last words; {HOG}; sleep 900", memory="64MiB"))
        assert status.state == "failed"
        assert OVER in status.reason
        assert "last words" in status.failure.output
        (cluster.directory / "go").touch()
        assert cluster.wait(neighbour).state == "succeeded"

    @pytest.mark.parametrize(
        "script",
        [f"{HOG}; exit 0", "exec head -c 300M /dev/zero > /dev/shm/full"],
        ids=["a script that ignores it", "files in memory, for which the supervisor dies"],
    )
    def test_the_reason_is_given_whichever_process_the_kernel_kills(self, cluster, script):
        status = cluster.wait(cluster.submit(script, memory="64MiB"))
        Path("/dev/shm/full").unlink(missing_ok=True)
        assert status.state == "failed"
        assert OVER in status.reason

    @pytest.mark.parametrize("flags", [{}, {"memory": "400MiB"}])
    def test_a_job_within_its_memory_or_with_no_limit_succeeds(self, cluster, flags):
        assert cluster.wait(cluster.submit(HOG, **flags)).state == "succeeded"

    def test_an_exec_shares_its_workers_limit(self, cluster):
        job = cluster.submit("sleep 900", memory="64MiB")
        cluster.await_running(job)
        assert cluster.shoal("exec", job, "--", *HOG.split()).returncode != 0
        assert OVER in cluster.wait(job).reason

    def test_a_job_is_throttled_to_its_cpus(self, cluster):
        job = cluster.submit("yes > /dev/null & yes > /dev/null", cpus=0.25)
        file = cgroup_of(cluster.await_running(job)[0].pid) / "cpu.stat"
        wait_until(lambda: counters(file)["nr_throttled"] >= 30)
        used = counters(file)
        cluster.client.cancel(job)
        # In microseconds for each of the kernel's own periods, of 100,000.
        assert used["usage_usec"] / used["nr_periods"] < 35_000

    def test_a_job_cannot_pass_its_number_of_processes(self, cluster):
        script = "for i in $(seq 60); do sleep 900 & echo $i > started; done"
        status = cluster.wait(cluster.submit(script))
        assert "after it reached its limit of 40 processes and threads" in status.reason
        assert 30 < int((cluster.directory / "started").read_text()) < 40

    @pytest.mark.parametrize("gpus", [0, 1, 3])
    def test_a_job_opens_only_its_own_gpus(self, cluster, gpus):
        script = OPEN_DEVICES.format("opened") + "    echo $CUDA_VISIBLE_DEVICES > given"
        assert cluster.wait(cluster.submit(script, gpus=gpus)).state == "succeeded"
        given = (cluster.directory / "given").read_text().replace(",", " ").split()
        own = sorted(str(MINORS[stand_in_gpus.UUIDS.index(name)]) for name in given)
        assert len(own) == gpus
        assert (cluster.directory / "opened").read_text().split() == [*own, "ctl"]

    def test_ranks_of_a_gang_on_one_node_open_each_others_gpus(self, cluster):
        job = cluster.submit(OPEN_DEVICES.format("rank$RANK"), gpus=1, workers=2)
        assert cluster.wait(job).state == "succeeded"
        first, second = ((cluster.directory / f"rank{n}").read_text().split() for n in (0, 1))
        assert first == second
        assert len(first) == 3

    def test_each_element_of_an_array_has_a_cgroup_which_ends_with_it(self, cluster):
        job = cluster.submit("cat /proc/self/cgroup >> cgroups", array="0-5%1")
        assert cluster.wait(job).state == "succeeded"
        lines = set((cluster.directory / "cgroups").read_text().split())
        assert len(lines) == 6
        assert not any((MOUNT / line.removeprefix("0::/")).exists() for line in lines)

    def test_no_process_outlives_its_supervisor_and_fork_server(self, cluster):
        job, pid = escaped(cluster, "first")
        supervisor = psutil.Process(cluster.await_running(job)[0].pid).parent()
        kill_at_once([supervisor, supervisor.parent()])
        assert cluster.wait(job).state == "failed"
        assert not is_alive(pid)

    def test_no_process_outlives_its_agent_too(self, cluster):
        job, pid = escaped(cluster, "second")
        cgroup = cgroup_of(pid)
        kill_at_once(psutil.Process(cluster.await_running(job)[0].pid).parents()[:3])
        wait_until(lambda: not is_alive(pid) and not cgroup.exists())


class TestAccountsInAScope:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls):
        config = NODE + "[security]\nrun_as_user = true\n"
        with cluster_up(open_directory(), config, env={"SHOAL_CGROUP": "systemd"}) as cluster:
            cluster.ana = cluster.client_of("ana")
            yield cluster

    def test_a_job_can_neither_leave_its_cgroup_nor_raise_its_limits(self, cluster):
        script = f"""
            own={MOUNT}$(cut -d: -f3 /proc/self/cgroup)
            id -un > account
            for to in {MOUNT} $own/../../daemons $own/..; do echo $$ > $to/cgroup.procs; done
            echo max > $own/memory.max
            mkdir $own/child && touch made
            {HOG}
        """
        status = cluster.wait(cluster.submit(script, client=cluster.ana, memory="64MiB"))
        assert OVER in status.reason
        assert status.failure.output.count("Permission denied") == 5
        assert (cluster.directory / "account").read_text() == "ana\n"

    def test_the_next_agent_empties_the_scope_of_a_killed_one(self, cluster):
        job, pid = escaped(cluster, "pid", client=cluster.ana)
        scope = cgroup_of(pid).parents[1]
        assert re.fullmatch(r"shoal-a-\w+-\d+\.scope", scope.name)
        kill_at_once(psutil.Process(cluster.await_running(job)[0].pid).parents()[:3])
        wait_until(lambda: not is_alive(pid) and not scope.exists())


def service_client(home):
    """Wait for the controller of this SHOAL_HOME and for its node, and return a client."""

    def connect():
        try:
            client = shoal.Client("http://127.0.0.1:7790", (home / "token").read_text().strip())
            return [node.state for node in client.nodes()] == ["up"] and client
        except (OSError, shoal.ShoalError):
            return None

    return wait_until(connect, timeout=300)


def test_a_unit_with_delegate_needs_no_setting():
    home = open_directory() / "home"
    unit = ["systemd-run", "--unit=delegated", "-p", "Delegate=yes", "-E", f"SHOAL_HOME={home}"]
    run(*unit, sys.executable, "-m", "shoal", "up", "--port", "7790")
    try:
        client = service_client(home)
        assert client.nodes()[0].limits.enforced == ("memory", "cpus", "processes", "gpus")
        assert OVER in client.wait(client.submit(HOG.split(), memory="64MiB")).reason
    finally:
        run("systemctl", "stop", "delegated")


def test_root_takes_no_cgroup_that_it_was_not_given():
    before = set(MOUNT.rglob("*shoal*"))
    with cluster_up(open_directory(), NODE) as cluster:
        assert cluster.wait(cluster.submit("cat /proc/self/cgroup > own")).state == "succeeded"
        assert (cluster.directory / "own").read_text() == Path("/proc/self/cgroup").read_text()
        limits = cluster.client.nodes()[0].limits
        assert (limits.method, limits.reason) == ("watching", "")
        assert set(MOUNT.rglob("*shoal*")) <= before


def test_the_example_unit_limits_jobs_without_root_and_they_outlive_its_restart():
    shutil.copy(Path(__file__).parents[3] / "examples/shoal.service", "/etc/systemd/system")
    for directory in ("/opt/shoal/bin", "/etc/shoal"):
        os.makedirs(directory, exist_ok=True)
    command = Path("/opt/shoal/bin/shoal")
    command.write_text(f'#!/bin/sh\nexec {sys.executable} -m shoal "$@" --port 7790\n')
    command.chmod(0o755)
    Path("/etc/shoal/cluster.toml").write_text(NODE)
    run("loginctl", "enable-linger", "shoal")
    run("systemctl", "start", f"user@{pwd.getpwnam('shoal').pw_uid}")
    run("systemctl", "start", "shoal")
    client = service_client(Path("/var/lib/shoal"))
    limits = client.nodes()[0].limits
    assert limits.enforced == ("memory", "cpus", "processes"), limits
    assert limits.reason == "GPUs are not kept apart, since the agent is not root"
    directory = open_directory()
    script = f"until [ -e {directory}/go ]; do sleep 0.5; done; {HOG}"
    job = client.submit(["sh", "-c", script], memory="64MiB")
    wait_until(lambda: [worker.state for worker in client.status(job).workers] == ["running"])
    run("systemctl", "restart", "shoal")
    client = service_client(Path("/var/lib/shoal"))
    (directory / "go").touch()
    assert OVER in client.wait(job).reason
    assert client.status(job).workers[0].starts == 1
