"""The lines and marks of a job's plots, from given events, series and measurements."""

from shoal.controller.web.dashboard.plots import metrics, runs, use
from shoal.controller.web.dashboard.plots.shapes import Mark, points_of
from shoal.protocol.api import Amount, UsagePoint
from shoal.records.jobs import Event, WorkerId
from shoal.records.metrics import Series
from shoal.util.step_function import StepFunction


def events(*entries, first=1):
    return [
        Event(seq=seq, time=time, type=f"worker_{what}", job="1", worker=worker, attempt=attempt)
        for seq, (time, what, worker, attempt) in enumerate(entries, first)
    ]


def counts(found, running=()):
    function = runs.worker_count(runs.runs_of(found, running), 0)
    return dict(zip(function.times, function.values, strict=True))


def test_a_worker_ends_once_and_one_that_never_started_does_not_count():
    found = events(
        (1, "started", 0, 0),
        (2, "started", 1, 0),
        (3, "failed", 2, 0),
        (4, "lost", 1, 0),
        (5, "succeeded", 1, 0),
        (6, "started", 1, 1),
    )
    assert counts(found) == {0: 0, 1: 1, 2: 2, 4: 1, 6: 2}


def test_workers_that_started_before_the_known_events_count():
    found = events((5, "preempted", 0, 0), first=9000)
    assert counts(found, [WorkerId("1", 1, 0)]) == {0: 2, 5: 1}


def test_workers_that_end_together_share_a_mark():
    found = events((1, "preempted", 0, 0), (1.1, "preempted", 1, 0), (9, "lost", 0, 1))
    assert runs.marks_of(found) == [
        Mark(1, "preempted", "2 workers preempted"),
        Mark(9, "failed", "worker 0 lost"),
    ]


def test_a_mark_is_at_the_step_that_a_job_resumed_from_in_each_series_that_shares_its_steps():
    loss = Series("loss", [0, 10, 20, 30], [1, 2, 11, 12], [4, 3, 2, 1])
    test_loss = Series("test loss", [0, 30], [1, 12], [4, 1])
    epochs = Series("epochs", [0, 1], [1, 12], [0, 1])
    workers = StepFunction.of([(0, 4), (5, 0), (10, 2)])
    plots = metrics.metric_plots(
        [loss, test_loss, epochs], "step", workers, [Mark(5, "failed", "")]
    )
    assert [plot.marks[0].x for plot in plots] == [10, 10, 0]
    assert (plots[0].lines[1].x, plots[0].lines[1].y) == ([0, 20, 30], [4, 2, 2])


def test_by_time_a_replayed_step_is_in_order_and_an_infinity_is_a_gap():
    series = Series("loss", [0, 1, 2], [1, 9, 3], [5, "Infinity", 7])
    (plot,) = metrics.metric_plots([series], "time", StepFunction(), [])
    assert (plot.lines[0].x, plot.lines[0].y) == ([1, 3, 9], [5, 7, None])
    assert plot.note == "Infinity at step 1."


def test_a_wait_in_the_queue_shows_no_use_and_does_not_dilute_what_follows():
    point = UsagePoint(time=100, cpus=0.2, gpus=0, memory_bytes=64, gpu_memory_bytes=0)
    workers = StepFunction.of([(0, 2), (5, 0), (95, 1)])
    cpus, memory = use.use_plots(Amount(4, 0, 0), use.Measured(0, [point]), workers, [])
    assert [(line.x, line.y) for line in cpus.lines] == [
        ([0, 5, 95, 100], [2, 0, 2, 2]),
        ([0, 5, 95, 100], [8, 0, 4, 4]),
    ]
    assert [line.y for line in memory.lines] == [[64, 0, 64, 64]]


def test_a_value_is_drawn_up_to_the_gap_that_follows_it():
    function = StepFunction.of([(0, 1), (10, None), (20, 2)])
    assert points_of(function, 0, 30) == ([0, 9.99, 10, 20, 30], [1, 1, None, 2, 2])
