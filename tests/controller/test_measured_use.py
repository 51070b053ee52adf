"""What real jobs are measured to use, and idle_timeout, on a machine with a stand-in for NVML."""

import sys

import httpx
import pytest
from support.cli import TIMEOUT, wait_until
from support.cluster import cluster_up
from support.shells import SHELL, await_prompt, exit_code, on_terminal
from support.stand_in_gpus import UUIDS, set_load, with_gpus

MIB = 1 << 20
CONFIG = """
[nodes.a]
cpus = 32
memory = "8GiB"
gpus = 3
[queues.default]
capacity = 50
[queues.strict]
capacity = 50
idle_timeout = "2s"
"""
PYTHON = f"{sys.executable} -I -S -c"
BURN = f"{PYTHON} 'import time\nwhile time.process_time() < 0.2: pass'"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("measured")
    env = with_gpus(directory) | {"CUDA_VISIBLE_DEVICES": "0,1,2"}
    with cluster_up(directory, CONFIG, env=env) as cluster:
        yield cluster


def usage_once(cluster, job, holds):
    return wait_until(lambda: holds(usage := cluster.client.status(job).usage) and usage)


def end(cluster, job):
    cluster.client.cancel(job)
    return cluster.wait(job)


def test_short_children_count_and_the_next_job_inherits_nothing(cluster):
    hog = f"{PYTHON} 'b\"x\" * (150 << 20)'"
    first = cluster.wait(cluster.submit(f"{BURN}; {BURN}; {hog}")).usage
    second = cluster.wait(cluster.submit("true")).usage
    assert 0.4 <= first.cpu_seconds < 1.5
    assert 150 * MIB < first.peak_memory_bytes < 190 * MIB
    assert second.cpu_seconds < 0.1
    assert 0 < second.peak_memory_bytes < 60 * MIB
    assert first.gpu_busy is first.peak_gpu_memory_bytes is None


def test_an_array_sums_its_elements_and_their_restarts(cluster):
    array = cluster.wait(cluster.submit(f"{BURN}; false", array="0-1", max_restarts=1))
    each = [cluster.client.status(element.id).usage.cpu_seconds for element in array.elements]
    assert all(0.4 <= seconds < 0.7 for seconds in each)
    assert array.usage.cpu_seconds == pytest.approx(sum(each), abs=0.01)


def test_a_running_job_counts_orphans_and_shared_pages_once_across_a_restart(cluster):
    forks = "import os, time; x = b'x' * (80 << 20); os.fork(); os.fork(); time.sleep(600)"
    job = cluster.submit(f'({BURN} &); {PYTHON} "{forks}"', workers=2, memory="1GiB")
    before = usage_once(cluster, job, lambda u: u.cpu_seconds > 0.38 and u.memory_bytes > 160 * MIB)
    assert 80 * MIB < before.peak_worker_memory_bytes < 110 * MIB
    assert "at a worker's peak, of 1 GiB asked for" in cluster.ok("status", job)
    cluster.restart()
    usage_once(cluster, job, lambda usage: usage.memory_bytes > 160 * MIB)
    after = end(cluster, job).usage
    assert before.cpu_seconds <= after.cpu_seconds < before.cpu_seconds + 0.38
    assert 160 * MIB < after.peak_memory_bytes < 220 * MIB


def test_mapped_files_are_not_memory_and_a_brief_peak_is(cluster):
    (cluster.directory / "data").write_bytes(bytes(120 * MIB))
    script = (
        "import mmap, time; f = open('data', 'rb'); m = mmap.mmap(f.fileno(), 0, prot=1); "
        "m[::4096]; len(b'x' * (50 << 20)); print(flush=True); time.sleep(600)"
    )
    job = cluster.submit([sys.executable, "-I", "-S", "-c", script])
    wait_until(lambda: cluster.client.logs(job))
    usage_once(cluster, job, lambda u: u.peak_memory_bytes > 50 * MIB > u.memory_bytes)
    assert end(cluster, job).usage.peak_memory_bytes < 70 * MIB


def test_a_job_is_idle_only_if_its_gpu_is_too(cluster):
    set_load(cluster.directory, 0, 50, memory=3 << 30)
    set_load(cluster.directory, 1, 0, memory=1 << 30)
    set_load(cluster.directory, 2, None)
    jobs = []
    for _ in range(3):
        jobs.append(cluster.submit("sleep 600", gpus=1, queue="strict"))
        cluster.await_running(jobs[-1])
    busy, idle, unknown = jobs
    wait_until(lambda: cluster.events(idle, "job_idle"))
    gpus = cluster.client.nodes()[0].gpus
    assert [(g.name, g.busy, g.memory_bytes, g.job) for g in gpus[::2]] == [
        (UUIDS[0], 0.5, 3 << 30, busy),
        (UUIDS[2], None, None, unknown),
    ]
    ended = cluster.client_of("ben").wait(idle, TIMEOUT)
    assert (ended.state, ended.usage.gpu_busy) == ("cancelled", 0)
    assert ended.reason.endswith("for 2s (its queue's idle_timeout)")
    assert "It is cancelled in 2s unless it uses them]" in cluster.client.logs(idle)
    assert not cluster.events(busy, "job_idle") + cluster.events(unknown, "job_idle")

    assert f"{UUIDS[0]}  {busy}" in cluster.ok("nodes")
    usage = cluster.json("status", busy)["usage"]
    assert (usage["gpu_busy"], usage["peak_gpu_memory_bytes"]) == (0.5, 3 << 30)
    assert [(gpu["name"], gpu["worker"]) for gpu in usage["gpus"]] == [(UUIDS[0], 0)]
    for job in busy, unknown:
        assert end(cluster, job).usage.gpus == ()
    headers = {"Authorization": f"Bearer {cluster.token}"}
    url = f"{cluster.address}/api/v1/jobs/{busy}/usage"
    point = httpx.get(url, headers=headers, trust_env=False).json()[0]
    assert (point["gpus"], point["gpu_memory_bytes"]) == (pytest.approx(0.5, abs=0.25), 3 << 30)


@pytest.mark.long
def test_a_follower_is_warned_and_work_in_processes_that_nobody_waits_for_is_not_idle(cluster):
    script = """
import os, signal, time
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
if not os.fork():
    while time.process_time() < 2: pass
    os._exit(0)
while True:
    began = time.process_time()
    while time.process_time() < began + 0.02: pass
    time.sleep(0.1)
"""
    working = cluster.submit([sys.executable, "-c", script], queue="strict")
    for _ in range(2):
        done = cluster.shoal("run", "--queue", "strict", "--", "sleep", "600")
        assert done.returncode == 1
        assert "It is cancelled in 2s unless it uses them" in done.stderr
        assert "was cancelled for being idle" in done.stderr
    assert not cluster.events(working, "job_idle")
    end(cluster, working)


@pytest.mark.long
def test_an_idle_shell_is_warned_on_its_terminal_and_a_key_saves_it(cluster):
    arguments = "shell", "--queue", "strict", "--", *SHELL
    with on_terminal(cluster.directory, cluster.env, *arguments) as shell:
        await_prompt(shell)
        shell.expect(r"job (\d+) has used neither")
        job = shell.match[1]
        shell.send(" ")
        shell.expect("has used neither")
        assert len(cluster.events(job, "job_active")) == 1
        shell.expect("cancelled for being idle")
        assert exit_code(shell) != 0
