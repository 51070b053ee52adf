"""The invariants of holds and dependencies, judged from the events and the specs alone."""

ENDINGS_THAT_MEET = {
    "after": {"job_succeeded"},
    "after_any": {"job_succeeded", "job_failed", "job_cancelled"},
    "after_failure": {"job_failed", "job_cancelled"},
}


class WaitingRules:
    """Checks that a job asks for resources exactly when nothing keeps it back."""

    def __init__(self, seen):
        self._seen = seen
        self._endings = {}  # by job
        self._held = set()
        self._queued = set()  # as of the last check

    def note(self, job, event):
        if event.type == "job_held" or (event.type == "job_submitted" and job.spec.hold):
            self._held.add(job.id)
        elif event.type == "job_released":
            self._held.remove(job.id)
        elif event.type in ENDINGS_THAT_MEET["after_any"]:
            self._endings[job.id] = event.type
        if event.type in ("job_submitted", "job_requeued"):
            self._queued.add(job.id)

    def verdicts(self, job):
        """Return True, False or None, for not yet, for each of a job's conditions."""
        return [
            self._endings[other] in meeting if other in self._endings else None
            for flag, meeting in ENDINGS_THAT_MEET.items()
            for other in getattr(job.spec, flag)
        ]

    def check(self, cluster):
        asking = {request.job for request, _ in cluster.scheduler.waiting()}
        for job in cluster.jobs.values():
            verdicts = self.verdicts(job)
            assert False not in verdicts, f"job {job.id} waits for what cannot happen"
            assert len(job.awaits) == verdicts.count(None)
            if None in verdicts or (job.id in self._held and job.id in self._queued):
                self._seen["waiting" if None in verdicts else "held"] += 1
                assert not job.holding, f"job {job.id} was started too soon"
                assert job.id not in asking
                assert not cluster.scheduler.reservations(job.id)
            elif job.state == "queued":
                assert job.id in asking, f"job {job.id} is kept back by nothing"
        self._queued = {job.id for job in cluster.jobs.values() if job.state == "queued"}
