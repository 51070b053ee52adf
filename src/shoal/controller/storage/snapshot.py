"""A read-only copy of the cluster as it was last stored, to show while nothing can be stored."""

from msgspec.structs import replace

from shoal.controller.storage.store import Store
from shoal.lifecycle import Cluster, Settings
from shoal.scheduler import Scheduler


def load_snapshot(store: Store, live: Cluster) -> Cluster:
    """Return the stored jobs and usage, under the policy of the `live` cluster."""
    snapshot = Cluster(Scheduler(), Settings())
    snapshot.configure(live.scheduler.policy)
    _copy_nodes(snapshot, store, live)
    for reading in store.readings():
        snapshot.meters.restore(reading)
    for job in store.unfinished_jobs():
        snapshot.restore(job)
        snapshot.scheduler.ask(
            job.id, 1, 0 if job.teardown or job.array or not job.is_eligible else job.vacancies
        )
    refresh_snapshot(snapshot, store, live)
    return snapshot


def refresh_snapshot(snapshot: Cluster, store: Store, live: Cluster) -> None:
    """Copy what does not wait for the database: which nodes are usable, and training progress."""
    _copy_nodes(snapshot, store, live)
    for job in snapshot.jobs.values():
        if current := live.jobs.get(job.id):
            job.progress, job.stall = current.progress, current.stall
        for worker in job.holding.values():
            if not live.find(job.id_of(worker)):
                worker.pid = None  # its process has ended


def _copy_nodes(snapshot: Cluster, store: Store, live: Cluster) -> None:
    for record in store.nodes():
        spec = record.declared
        if record.label is not None:
            spec = replace(spec, label=record.label)
        snapshot.set_node(spec, live.scheduler.is_usable(spec.name))
