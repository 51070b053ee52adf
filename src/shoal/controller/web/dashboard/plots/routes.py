"""The routes from which a page's script fetches each card of plots."""

from collections.abc import Sequence
from typing import Annotated, TypeVar

from fastapi import APIRouter, Query, Response

from shoal.controller.api.access import Caller
from shoal.controller.api.job_usage import history_of
from shoal.controller.api.queue_history import KEPT_SECONDS
from shoal.controller.service import Service
from shoal.controller.web.dashboard.authentication import VisitorDep
from shoal.controller.web.dashboard.plots import metrics, queues, runs, use
from shoal.controller.web.dashboard.plots.shapes import Card, Mark, Plot
from shoal.controller.web.dashboard.plots.zone import utc_offsets
from shoal.controller.web.dependencies import ServiceDep, json_response
from shoal.lifecycle import Job
from shoal.lifecycle.arrays import spec_of
from shoal.protocol.api import PAGE_SIZE, JobStatus
from shoal.records.arrays import element_id
from shoal.records.jobs import Event
from shoal.util import clock
from shoal.util.step_function import StepFunction

T = TypeVar("T")

_PLOTS = 12  # on one page of a card
_ARRAY_PLOTS = 6
_ELEMENTS = 10  # in one plot: as many as plots.css has colours
_ELEMENT_POINTS = 400
_MAX_EVENTS = 5 * PAGE_SIZE

Page = Annotated[int, Query(ge=0)]

router = APIRouter(prefix="/plots")


@router.get("/queues")
async def queue_card(
    service: ServiceDep,
    _: VisitorDep,
    seconds: Annotated[int, Query(ge=60, le=KEPT_SECONDS)] = 3600,
    page: Page = 0,
) -> Response:
    shares = queues.histories(service)
    plots = queues.share_plots(_page(shares, page, _PLOTS), seconds)
    return _card(plots, page=_numbered("queues", len(shares), _PLOTS))


@router.get("/jobs/{job}/metrics")
async def metric_card(
    service: ServiceDep,
    visitor: VisitorDep,
    job: str,
    by: metrics.By = "step",
    page: Page = 0,
    elements: Page = 0,
) -> Response:
    caller, store = visitor.caller, service.committer.store
    visible = service.jobs.visible(caller, job)
    if not visible.is_full:
        return _card([])
    if visible.job.array:
        return _array_metrics(service, caller, visible.job, by, page, elements)
    if not (names := list(store.latest_metrics(job))):
        return _card([])
    series = service.jobs.metrics(caller, job, _page(names, page, _PLOTS))
    workers, marks, note = _course(service, caller, await service.jobs.status(caller, job))
    plots = metrics.metric_plots(series, by, workers, marks)
    return _card(plots, note, page=_numbered("metrics", len(names), _PLOTS))


@router.get("/jobs/{job}/use")
async def use_card(
    service: ServiceDep, visitor: VisitorDep, job: str, elements: Page = 0
) -> Response:
    caller = visitor.caller
    found = service.jobs.visible(caller, job).job
    if found.array:
        return _array_use(service, caller, found, elements)
    if (measured := _measured(found)) is None:
        return _card([])
    status = await service.jobs.status(caller, job)
    workers, marks, note = _course(service, caller, status)
    return _card(use.use_plots(use.worker_size(status), measured, workers, marks), note)


def _array_metrics(
    service: Service, caller: Caller, array: Job, by: metrics.By, page: int, elements: int
) -> Response:
    ids, store = _element_ids(array, elements), service.committer.store
    names = list(dict.fromkeys(name for each in ids for name in store.latest_metrics(each)))
    lines: dict[str, list[metrics.ElementSeries]] = {
        name: [] for name in _page(names, page, _ARRAY_PLOTS)
    }
    for colour, each in enumerate(ids if lines else ()):
        for series in service.jobs.metrics(caller, each, lines, _ELEMENT_POINTS):
            lines[series.name].append(metrics.ElementSeries(each, colour, series))
    groups = _element_groups(array)
    return _card(
        [metrics.element_plot(name, by, found) for name, found in lines.items()],
        "These elements have logged nothing." if groups and not names else "",
        page=_numbered("metrics", len(names), _ARRAY_PLOTS),
        elements=groups,
    )


def _array_use(service: Service, caller: Caller, array: Job, elements: int) -> Response:
    jobs = [service.jobs.visible(caller, each).job for each in _element_ids(array, elements)]
    found = {n: (job.id, measured) for n, job in enumerate(jobs) if (measured := _measured(job))}
    groups = _element_groups(array)
    return _card(
        use.element_use_plots(array.request.resources.times(array.spec.max_workers), found),
        "These elements have not been measured." if groups and not found else "",
        elements=groups,
    )


def _course(
    service: Service, caller: Caller, job: JobStatus
) -> tuple[StepFunction, list[Mark], str]:
    """Return a job's worker count and marks over time, and a note if early ones are left out."""
    record = service.jobs.visible(caller, job.id).job
    events: list[Event] = []
    for after in range(max(0, record.events - _MAX_EVENTS), record.events, PAGE_SIZE):
        events += service.jobs.events(caller, job.id, after)
    running = [record.id_of(worker) for worker in record.holding.values() if worker.has_process]
    is_cut = record.events > _MAX_EVENTS
    since = events[0].time if is_cut and events else job.submitted_at
    marks = runs.marks_of(events)
    is_cut |= len(marks) > runs.MAX_MARKS
    note = "Only the latest preemptions, failures and changes of workers are shown." * is_cut
    return runs.worker_count(runs.runs_of(events, running), since), marks[-runs.MAX_MARKS :], note


def _measured(job: Job) -> use.Measured | None:
    if not (points := history_of(job)):
        return None
    return use.Measured(points[-1].time - job.history[-1].offset + job.history[0].offset, points)


def _element_ids(array: Job, page: int) -> list[str]:
    return [element_id(array.id, i) for i in _page(spec_of(array).indices, page, _ELEMENTS)]


def _element_groups(array: Job) -> list[str]:
    indices = spec_of(array).indices
    groups = [indices[skip : skip + _ELEMENTS] for skip in range(0, len(indices), _ELEMENTS)]
    return [f"elements {group[0]} to {group[-1]}" for group in groups] if len(groups) > 1 else []


def _page(items: Sequence[T], page: int, size: int) -> Sequence[T]:
    """Return one page of items, or the last if there are fewer pages."""
    skip = min(page, max(0, len(items) - 1) // size) * size
    return items[skip : skip + size]


def _numbered(what: str, count: int, size: int) -> list[str]:
    """Return the names of the pages of `count` things, unless they fit on one."""
    skips = range(0, count, size) if count > size else ()
    return [f"{what} {skip + 1} to {min(skip + size, count)} of {count}" for skip in skips]


def _card(plots: list[Plot], note: str = "", **choices: list[str]) -> Response:
    response = json_response(Card(plots, note, choices, utc_offsets(clock.unix_now())))
    response.headers.update({"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"})
    return response
