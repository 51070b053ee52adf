"""The totals of what a job uses, its history, and its queue's idle_timeout."""

import pytest
from lifecycle.test_rules import OneJob
from support.scheduling import policy, queue

from shoal.config import load_config
from shoal.controller.api.job_usage import history_of, usage_of
from shoal.controller.api.visibility import public_reason
from shoal.lifecycle.measured import MAX_POINTS
from shoal.records.jobs import Exit
from shoal.records.measured import GpuReading, Use, WorkerReading


class Measured(OneJob):
    """A job whose running workers are measured by a node that keeps their totals."""

    def __init__(self, timeout=None, **flags):
        super().__init__(**flags)
        self.cluster.configure(policy(queue("default", idle_timeout=timeout)))
        self._cpu = {}

    def work(self, seconds, *cpus, memory=0, gpu=(), step=1):
        """Let time pass, in which each worker keeps this many CPUs busy, or None for no report."""
        for _ in range(seconds // step):
            self.now += step
            self.last = []
            for slot, busy in enumerate(cpus):
                if busy is not None:
                    worker = self.worker(slot)
                    cpu = self._cpu[worker] = self._cpu.get(worker, 0) + busy * step
                    use = Use(cpu_seconds=cpu, peak_memory=memory)
                    gpus = tuple(GpuReading("a", each) for each in gpu)
                    self.last.append((worker, WorkerReading(self.now, use, cpu, memory, gpus)))
            self.cluster.measurements.record(self.now, self.last)
            self._advance()
        return self

    @property
    def usage(self):
        return usage_of(self.job, self.cluster)

    def times_of(self, kind):
        return [event.time for event in self.events if event.type == kind]


def test_use_is_summed_over_workers_and_attempts_and_a_late_reading_adds_nothing():
    one = Measured(workers=2, mode="independent", max_restarts=1).work(10, 1, 0.5, memory=100)
    assert (one.usage.cpu_seconds, one.usage.peak_memory_bytes) == (15, 200)
    late = one.last[1:]
    one.play("1 crashes").cluster.measurements.record(one.now, late)
    one.work(4, 1, 1, memory=30)
    assert (one.usage.cpu_seconds, one.usage.memory_bytes) == (23, 60)
    final = Exit(code=0, use=Use(cpu_seconds=14.5, peak_memory=150))
    one.cluster.worker_reported(one.now, one.worker(0), 7, None, final)
    usage = one.play("1 succeeds").usage
    assert (usage.cpu_seconds, usage.memory_bytes) == (23.5, 0)
    assert (usage.peak_memory_bytes, usage.peak_worker_memory_bytes) == (200, 150)


def test_a_worker_that_is_lost_keeps_what_was_measured():
    one = Measured().work(10, 1)
    assert one.play(f"{one.job.workers[0].node} goes").usage.cpu_seconds == 10


def test_measurements_are_stored_once_a_minute():
    one, stored = Measured().work(1, 1), 0
    for _ in range(180):
        one.now += 1
        stored += one.cluster.measurements.record(one.now, one.last)
        one._advance()
    assert stored == 3


def test_a_long_history_is_bounded_and_keeps_its_shape():
    one = Measured().work(3000, 1, memory=10, step=5).work(5, 1, memory=99, step=5)
    points = history_of(one.work(3000, 0, memory=10, step=5).job)
    assert MAX_POINTS / 2 - 1 <= len(points) <= MAX_POINTS
    assert [point.memory_bytes for point in points].count(99) == 1
    assert sum(point.cpus for point in points) / len(points) == pytest.approx(0.5, abs=0.05)
    assert (points[0].cpus, points[-1].cpus) == (1, 0)


@pytest.mark.parametrize("mode", ["gang", "elastic", "independent"])
def test_an_idle_job_is_warned_and_then_cancelled(mode):
    one = Measured(100, workers=2, mode=mode).work(50, 0, 1).work(124, 0, 0)
    assert (one.times_of("job_idle"), one.job.teardown) == ([150], None)
    assert one.work(2, 0, 0).play("0 obeys, 1 obeys").job.state == "cancelled"
    assert "idle" in one.job.reason
    assert all(public_reason(e.reason) == e.reason for e in one.events if e.reason)


@pytest.mark.parametrize(
    ("cpus", "gpu", "is_idle"),
    [
        pytest.param((0.01, 0.01), (), True, id="polling is not use"),
        pytest.param((0, 0.05), (), False, id="one worker's light work is"),
        pytest.param((0, 0), (0, 0), True, id="GPUs that are only held"),
        pytest.param((0, 0), (0, 0.01), False, id="a kernel on one GPU"),
        pytest.param((0, 0), (None,), False, id="a GPU that does not answer"),
        pytest.param((0, None), (), False, id="a worker that is not measured"),
    ],
)
def test_what_counts_as_idle(cpus, gpu, is_idle):
    one = Measured(100, workers=2).work(300, *cpus, gpu=gpu)
    assert (bool(one.times_of("job_idle")), one.job.is_ending) == (is_idle, is_idle)


def test_a_job_that_asked_for_little_may_use_little():
    assert not Measured(100, cpus=0.01).work(300, 0.01).times_of("job_idle")


@pytest.mark.parametrize(
    "rescue",
    [
        lambda one: one.work(1, 1),
        lambda one: one.cluster.record_exec(one.now, one.worker(0)),
        lambda one: one.cluster.configure(policy(queue("default"))),
    ],
    ids=["work", "an exec", "a reload"],
)
def test_a_warning_is_taken_back(rescue):
    one = Measured(100).work(110, 0)
    assert one.job.idle_warning
    rescue(one)
    one.work(90, 0)
    assert (len(one.times_of("job_active")), one.job.idle_warning) == (1, None)
    assert not one.job.is_ending


def test_a_long_silence_of_the_node_does_not_skip_the_warning():
    one = Measured(100).work(1, 0).work(1000, 0, step=1000)
    assert (one.times_of("job_idle"), one.job.is_ending) == ([1001], False)


def test_idle_timeout_passes_down_and_can_be_lifted(tmp_path):
    (path := tmp_path / "c.toml").write_text(
        '[queues.root]\nidle_timeout = "2h"\n[queues.a]\n[queues.b]\nidle_timeout = "none"\n'
    )
    assert [q.idle_timeout for q in load_config(path).policy.root.children] == [7200, None]
