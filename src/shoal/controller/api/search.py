"""The search for jobs by id, user, name and time of ending, with arrays as their elements."""

from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import islice

from msgspec.structs import replace

from shoal.controller.api import arrays
from shoal.controller.api.access import Caller
from shoal.controller.api.visibility import Visibility
from shoal.controller.api.why import why_not_eligible
from shoal.controller.storage.committer import Committer
from shoal.controller.unix_time import moved_runs
from shoal.lifecycle import Job
from shoal.lifecycle.arrays import spec_of, unmade_element
from shoal.lifecycle.measured import total_use
from shoal.protocol.api import PAGE_SIZE, Amount
from shoal.protocol.search import JobSummary, Matches, Place, Search
from shoal.records.arrays import JOB_ID, base_id, format_array, index_of
from shoal.records.jobs import JobState
from shoal.util import clock

# A job, and the indices that it stands for if it is the first of an array's unmade elements.
_Found = tuple[Job, str | None]

_amount = lru_cache(maxsize=256)(Amount.of)


class JobSearch:
    """One page of a search, as its caller may see it. `known_users` are those with a token."""

    def __init__(
        self, committer: Committer, caller: Caller, wanted: Search, known_users: Collection[str]
    ) -> None:
        self._cluster, self._store = committer.shown, committer.store
        self._caller, self._wanted = caller, wanted
        self._names = set(wanted.names)
        self._users = set(wanted.users)
        if wanted.mine or (wanted.login in self._users and wanted.login not in known_users):
            self._users.add(caller.name)
        # The indices that are asked of each job, with None for all of it.
        self._asked: dict[str, set[int | None]] = {}
        for job in filter(JOB_ID.fullmatch, wanted.jobs):
            self._asked.setdefault(base_id(job), set()).add(index_of(job))
        self._offset, self._now = clock.offset(), clock.unix_now()
        self._reasons: dict[str, str] | None = None
        self._full_arrays: dict[str, bool] = {}

    def page(self) -> Matches:
        found = [] if self._wanted.page else list(self._unfinished())
        next_page = None
        if self._wanted.ended_after is not None:
            ended = list(islice(self._ended(self._wanted.ended_after), PAGE_SIZE + 1))
            if len(ended) > PAGE_SIZE:
                next_page = ended.pop()[0]
            found += [each for _, each in ended if each is not None]
        return Matches([job for each in found if (job := self._summary(*each))], next_page)

    def _unfinished(self) -> Iterator[_Found]:
        jobs = self._cluster.jobs
        for job in map(jobs.get, self._asked) if self._wanted.jobs else jobs.values():
            if job is None or job.is_element or not self._is_of_users(job):
                continue
            if job.array is None:
                if self._is_asked(job.id):
                    yield job, None
                continue
            made = self._cluster.arrays.elements(job.id)
            yield from ((each, None) for each in made if self._is_asked(each.id))
            if not job.array.is_dropped:
                rest = islice(enumerate(spec_of(job).indices), job.array.next, None)
                yield from self._unmade(job, [i for at, i in rest if at not in job.array.early])

    def _ended(self, since: float) -> Iterator[tuple[tuple[int, int], _Found | None]]:
        """Yield each ended job from the page's start on, after its number and its position.

        One that does not match is None, so that a page takes a bounded time whatever it finds.
        """
        first, position = self._wanted.page or (0, 0)
        since -= self._offset
        if self._wanted.jobs:
            numbers = [number for number in sorted(map(int, self._asked)) if number >= first]
        else:
            numbers = self._store.numbers_with_ends(since, first, PAGE_SIZE + 1)
        for number in numbers:
            start = position if number == first else 0
            job = self._cluster.jobs.get(str(number)) or self._store.job(str(number))
            if job is None or not self._is_of_users(job):
                yield (number, 0), None
            elif job.array is None:
                is_wanted = self._has_ended(job) and self._is_asked(job.id)
                yield (number, 0), (job, None) if is_wanted else None
            else:
                for at, each in self._ended_elements(job, since, start):
                    yield (number, at), each

    def _ended_elements(
        self, array: Job, since: float, start: int
    ) -> Iterator[tuple[int, _Found | None]]:
        """Yield an array's ended elements. Position 0 is those that were cancelled unmade."""
        assert array.array is not None
        if not start:
            unmade = None
            if array.array.is_dropped and (not array.state.is_final or self._has_ended(array)):
                made = self._store.element_states(array.id)
                indices = [index for index in spec_of(array).indices if index not in made]
                unmade = next(self._unmade(array, indices), None)
            yield 0, unmade
        asked = self._indices_asked(array.id)
        for index in self._store.ended_indices(array.id, since, max(start - 1, 0)):
            if asked is None or index in asked:
                yield index + 1, (self._store.elements(array, index, index)[0], None)

    def _unmade(self, array: Job, indices: list[int]) -> Iterator[_Found]:
        if (asked := self._indices_asked(array.id)) is not None:
            indices = [index for index in indices if index in asked]
        if indices and (first := unmade_element(array, indices[0])):
            yield first, format_array(indices)

    def _indices_asked(self, job: str) -> Collection[int | None] | None:
        asked = self._asked.get(job)
        return None if asked is None or None in asked else asked

    def _is_asked(self, job: str) -> bool:
        asked = self._indices_asked(base_id(job)) if self._asked else None
        return asked is None or index_of(job) in asked

    def _is_of_users(self, job: Job) -> bool:
        return not self._users or job.request.user in self._users

    def _has_ended(self, job: Job) -> bool:
        return job.state.is_final and (job.finished_at or 0) >= (self._wanted.ended_after or 0)

    def _summary(self, job: Job, indices: str | None) -> JobSummary | None:
        """Return a job as the caller may see it, or None if it has none of the wanted names."""
        cluster, spec, request = self._cluster, job.spec, job.request
        visible = Visibility.of(self._caller, job, cluster.scheduler)
        name = visible.name()
        if self._names and name not in self._names:
            return None
        summary = JobSummary(
            id=job.id,
            name=name,
            user=request.user,
            queue=request.queue,
            state=job.state,
            per_worker=_amount(request.resources),
            submitted_at=job.submitted_at,
            as_of=self._now,
            command=visible.command(),
            directory=visible.directory(),
            annotations=visible.annotations(),
            is_batch=spec.is_batch,
            has_script=bool(spec.script),
            may_requeue=spec.may_requeue,
            min_workers=spec.min_workers,
            nodes=request.nodes,
            node_label=request.label,
            priority=request.priority,
            time_limit=request.time_limit,
            waits=self._waits(job) if job.state is JobState.QUEUED else "",
            held=job.is_held and not job.state.is_final,
        )
        # Most jobs of a long list have none of these parts.
        if spec.whole_nodes or spec.required_nodes or spec.excluded_nodes:
            summary = replace(
                summary,
                whole_nodes=spec.whole_nodes,
                required_nodes=spec.required_nodes,
                excluded_nodes=spec.excluded_nodes,
            )
        if job.is_element or job.is_kept_back:
            summary = replace(
                summary,
                waits_for=arrays.awaits(job, cluster),
                unmet=arrays.unmet(job, cluster),
                needs_one_dependency=spec.needs_one_dependency,
                begins_at=arrays.begins_at(job, cluster),
            )
        if job.state is not JobState.QUEUED or job.requeues:
            summary = _with_runs(summary, visible)
        if job.is_element:
            array = cluster.jobs.get(base_id(job.id))
            limit = spec_of(array or job).limit
            summary = replace(summary, index=index_of(job.id), indices=indices, array_limit=limit)
            if indices and array and job.state.is_final:
                summary = replace(summary, finished_at=self._now)  # the array has yet to end
        return _moved(summary, self._offset) if self._offset and not job.state.is_final else summary

    def _waits(self, job: Job) -> str:
        """Return why a queued job waits, without the forecast that makes `why` slow."""
        if job.is_held:
            return "held"
        if job.is_kept_back and (kept_back := why_not_eligible(job)):
            return kept_back.reason
        if job.is_throttled and (array := self._cluster.jobs.get(base_id(job.id))):
            if not array.is_held and (kept_back := why_not_eligible(array)):
                return kept_back.reason
            return "array_limit" if self._is_full(array) else "turn"
        if self._reasons is None:
            self._reasons = self._cluster.scheduler.pending_reasons()
        return self._reasons.get(job.id, "turn")

    def _is_full(self, array: Job) -> bool:
        if array.id not in self._full_arrays:
            status = arrays.summary(array, self._cluster)
            running = status.counts[JobState.RUNNING]
            self._full_arrays[array.id] = status.limit is not None and running >= status.limit
        return self._full_arrays[array.id]


def _with_runs(summary: JobSummary, visible: Visibility) -> JobSummary:
    job = visible.job
    code, signal = None, None
    if job.exit is not None:
        code, signal = job.exit.code, job.exit.signal
    elif failure := visible.failure():
        code, signal = failure.exit_code, failure.signal
    workers = [] if job.started_at is None else sorted(job.workers.items())
    use = total_use(job)
    return replace(
        summary,
        cpu_seconds=use.cpu_seconds,
        peak_worker_memory_bytes=use.peak_memory,
        started_at=job.started_at,
        finished_at=job.finished_at,
        workers=tuple(Place(w.node, tuple(map(str, w.gpus))) for _, w in workers),
        is_stopping=job.teardown is not None,
        cause=job.cause,
        cancelled_by=job.cancelled_by,
        exit_code=code,
        exit_signal=signal,
        requeues=job.requeues,
        past_runs=job.past_runs,
    )


def _moved(summary: JobSummary, offset: float) -> JobSummary:
    """Return an unfinished job's summary in Unix time. An ended job is stored in it."""
    return replace(
        summary,
        submitted_at=summary.submitted_at + offset,
        started_at=summary.started_at and summary.started_at + offset,
        begins_at=summary.begins_at and summary.begins_at + offset,
        past_runs=moved_runs(summary.past_runs, offset),
    )
