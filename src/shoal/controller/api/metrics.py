"""The controller's Prometheus metrics. Counters begin at zero each time the controller starts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from shoal.controller.sessions.node_tracker import NodeTracker
from shoal.controller.storage.committer import Committer
from shoal.controller.storage.store import Store
from shoal.lifecycle import Effects, Job
from shoal.protocol.api import Amount
from shoal.records.jobs import Event, JobState
from shoal.records.scheduling import QueueStatus
from shoal.resources import Resources
from shoal.util import clock

_WAIT_BUCKETS = (0.1, 1, 10, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 86400, 7 * 86400)
_QUEUE_GAUGES: dict[str, tuple[str, Callable[[QueueStatus], float]]] = {
    "guaranteed_ratio": ("The queue's guarantee, as a share of the nodes", lambda q: q.guaranteed),
    "maximum_ratio": ("How far the queue may borrow", lambda q: q.maximum),
    "used_ratio": ("The largest share that the queue holds of any resource", lambda q: q.used),
    "running_jobs": ("Jobs that hold resources", lambda q: q.running_jobs),
    "waiting_jobs": ("Jobs that hold no resources", lambda q: q.waiting_jobs),
}
_UNITS: dict[str, Callable[[Resources | Amount], float]] = {
    "cpus": lambda amount: amount.cpus,
    "memory_bytes": lambda amount: amount.memory,
    "gpus": lambda amount: amount.gpus,
}


@dataclass(slots=True)
class _JobCounts:
    """What the metrics have already counted for one unfinished job."""

    repeated: int
    queued_at: float | None
    failed_slots: set[int | None] = field(default_factory=set)  # failed or lost, not yet restarted


class Metrics(Collector):
    """The Prometheus collector for queues, nodes and jobs.

    Counters are updated after each commit to the database. Gauges are computed at each scrape.
    """

    def __init__(self, committer: Committer, node_tracker: NodeTracker) -> None:
        self._committer, self._node_tracker = committer, node_tracker
        self._counts = {
            job.id: _restored_counts(job, committer.store)
            for job in committer.cluster.jobs.values()
            if job.array is None
        }
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"shoal_{name}", description, ["queue", *labels], registry=registry)

        self._preemptions = counter("preemptions", "Workers preempted, or evicted by a drain")
        self._recoveries = counter("recoveries", "Workers started again after failure or loss")
        self._repeated = counter("rounds_repeated", "Training iterations that were repeated")
        self._finished = counter("jobs_finished", "Jobs that have ended", "state")
        self._waits = Histogram(
            "shoal_job_wait_seconds",
            "From entering the queue to getting resources",
            ["queue"],
            buckets=_WAIT_BUCKETS,
            registry=registry,
        )
        registry.register(self)
        committer.listeners.append(self._count)

    def text(self) -> bytes:
        """Return all metrics in the Prometheus text format."""
        # Create every series at 0: one that first appears at 1 would show no increase.
        for queue in self._leaves():
            for metric in (self._preemptions, self._recoveries, self._repeated, self._waits):
                metric.labels(queue)
            for state in (state for state in JobState if state.is_final):
                self._finished.labels(queue, state)
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        description = "Whether the job database can be written"
        yield _gauge("database_writable", description, [{}], [self._committer.is_writable])
        scheduler = self._committer.shown.scheduler
        queues = [queue for label in scheduler.labels() for queue in scheduler.queues(label)]
        keys = [{"queue": queue.name, "label": queue.label} for queue in queues]
        for name, (description, read) in _QUEUE_GAUGES.items():
            yield _gauge(f"queue_{name}", description, keys, [read(queue) for queue in queues])
        nodes = self._node_tracker.statuses()
        names = [{"node": node.name, "label": node.label} for node in nodes]
        yield _gauge(
            "node_up", "Whether the node is connected", names, [n.state == "up" for n in nodes]
        )
        for unit, measure in _UNITS.items():
            held = [measure(queue.held) for queue in queues]
            yield _gauge(f"queue_held_{unit}", "Held by workers", keys, held)
            wanted = [measure(queue.wanted) for queue in queues]
            yield _gauge(f"queue_wanted_{unit}", "Requested but not yet allocated", keys, wanted)
            capacities = [measure(node.capacity) for node in nodes]
            yield _gauge(f"node_{unit}", "What the node has", names, capacities)
        yield self._longest_waits()

    def _longest_waits(self) -> Metric:
        now, longest = clock.now(), dict.fromkeys(self._leaves(), 0.0)
        for job in self._committer.shown.jobs.values():
            if (counts := self._counts.get(job.id)) and counts.queued_at is not None:
                queue = job.request.queue
                longest[queue] = max(longest[queue], now - counts.queued_at)
        description = "The longest wait so far among the queue's pending jobs"
        keys = [{"queue": queue} for queue in longest]
        return _gauge("queue_longest_wait_seconds", description, keys, list(longest.values()))

    def _leaves(self) -> list[str]:
        root = self._committer.cluster.scheduler.policy.root
        return [queue.path for queue in root.walk() if queue.is_leaf]

    def _count(self, effects: Effects) -> None:
        """Update the counters and the histogram of waits from one commit's changes."""
        jobs = {job.id: job for job in effects.jobs.values() if job.array is None}
        for job in jobs.values():
            if job.id not in self._counts:
                self._counts[job.id] = _JobCounts(job.recovery_stats.repeated, None)
        for event in effects.events:
            if event.job in jobs:  # an array's elements are counted, and not the array
                self._count_event(event, jobs[event.job].request.queue, self._counts[event.job])
        for job in jobs.values():
            counts, queue = self._counts[job.id], job.request.queue
            if counts.queued_at is not None and job.started_at is not None:
                self._waits.labels(queue).observe(max(0.0, job.started_at - counts.queued_at))
                counts.queued_at = None
            if job.recovery_stats.repeated > counts.repeated:
                self._repeated.labels(queue).inc(job.recovery_stats.repeated - counts.repeated)
                counts.repeated = job.recovery_stats.repeated
            if job.state.is_final:
                del self._counts[job.id]

    def _count_event(self, event: Event, queue: str, counts: _JobCounts) -> None:
        match event.type:
            case "job_submitted" | "job_requeued":
                counts.queued_at = event.time
            case "job_succeeded" | "job_failed" | "job_cancelled":
                self._finished.labels(queue, event.type.removeprefix("job_")).inc()
            case "worker_preempted":
                self._preemptions.labels(queue).inc()
            case "worker_failed" | "worker_lost":
                counts.failed_slots.add(event.worker)
            case "worker_started" if event.worker in counts.failed_slots:
                counts.failed_slots.remove(event.worker)
                self._recoveries.labels(queue).inc()


def _restored_counts(job: Job, store: Store) -> _JobCounts:
    """Return the initial counts for a job that was loaded from the database.

    A queued job's last event is its entry into the queue, so that is when its wait began.
    """
    latest = store.events(job.id, job.events - 1, 1) if job.state is JobState.QUEUED else []
    return _JobCounts(
        job.recovery_stats.repeated, latest[0].time - clock.offset() if latest else None
    )


def _gauge(name: str, description: str, keys: list[dict[str, str]], values: list[float]) -> Metric:
    gauge = GaugeMetricFamily(f"shoal_{name}", description)
    for labels, value in zip(keys, values, strict=True):
        gauge.add_sample(gauge.name, labels, float(value))
    return gauge
