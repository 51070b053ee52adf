"""The invariants of holds and dependencies, judged from the events and the specs alone."""

from shoal.records.arrays import base_id

ENDINGS_THAT_MEET = {
    "after": {"job_succeeded"},
    "after_any": {"job_succeeded", "job_failed", "job_cancelled"},
    "after_failure": {"job_failed", "job_cancelled"},
}


def _starts_held(job):
    """An element is made as its array is at that moment, and any other job as its spec says."""
    return job.spec.hold if job.id == base_id(job.id) else job.is_held


class WaitingRules:
    """Checks that a job asks for resources exactly when nothing keeps it back."""

    def __init__(self, seen):
        self._seen = seen
        self._endings = {}  # by job
        self._spoilt = set()  # arrays of which an element has not succeeded
        self._held = set()
        self._queued = set()  # as of the last check

    def note(self, job, event):
        if event.type == "job_held" or (event.type == "job_submitted" and _starts_held(job)):
            self._held.add(job.id)
        elif event.type == "job_released":
            self._held.discard(job.id)
        elif event.type in ENDINGS_THAT_MEET["after_any"]:
            self._endings[job.id] = event.type
            if event.type != "job_succeeded":
                self._spoilt.add(base_id(job.id))
        if event.type in ("job_submitted", "job_requeued"):
            self._queued.add(job.id)

    def verdicts(self, job):
        """Return True, False or None, for not yet, for each of a job's conditions."""
        return [
            self._verdict(flag, other)
            for flag in ENDINGS_THAT_MEET
            for other in getattr(job.spec, flag)
        ]

    def _verdict(self, flag, other):
        if other in self._endings:
            return self._endings[other] in ENDINGS_THAT_MEET[flag]
        return False if flag == "after" and other in self._spoilt else None

    def check(self, cluster):
        asking = {request.job for request, _ in cluster.scheduler.waiting()}
        for job in cluster.jobs.values():
            verdicts = self.verdicts(job)
            assert False not in verdicts, f"job {job.id} waits for what cannot happen"
            assert len(cluster.jobs[base_id(job.id)].awaits) == verdicts.count(None)
            if None in verdicts or (job.id in self._held and job.id in self._queued):
                self._seen["waiting" if None in verdicts else "held"] += 1
                assert not job.holding, f"job {job.id} was started too soon"
                assert job.id not in asking
                assert not cluster.scheduler.reservations(job.id)
            elif job.state == "queued" and not (job.array or job.is_throttled):
                assert job.id in asking, f"job {job.id} is kept back by nothing"
        self._queued = {job.id for job in cluster.jobs.values() if job.state == "queued"}
