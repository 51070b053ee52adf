"""The plots of each queue's use against its guarantee."""

import math
from collections.abc import Sequence

from shoal.controller.api.queue_history import ShareHistory
from shoal.controller.service import Service
from shoal.controller.web.dashboard.plots.shapes import Line, Plot, points_of
from shoal.util import clock
from shoal.util.step_function import StepFunction

_PERIODS = 240
_SHORTEST = 60.0


def histories(service: Service) -> list[ShareHistory]:
    """Return the history of each queue on the nodes of each label, with parents first."""
    labels = sorted({node.label for node in service.node_tracker.statuses()} or {""})
    every = [
        service.queue_history.of(label, queue.path)
        for label in labels
        for queue in service.scheduler.policy.root.walk()
        if queue.path
    ]
    # Most queues never use a label's nodes, and would only add empty plots.
    return [share for share in every if not share.label or any(share.used.values)]


def share_plots(shares: Sequence[ShareHistory], seconds: float) -> list[Plot]:
    """Return the plots of the last `seconds`, or of less if the history is shorter."""
    now = clock.now()
    first = min((share.used.times[0] for share in shares if share.used.times), default=now)
    start = max(now - seconds, min(first, now - _SHORTEST))
    return [_plot(share, start, now) for share in shares]


def _plot(share: ShareHistory, start: float, end: float) -> Plot:
    def points(function: StepFunction) -> tuple[list[float], list[float | None]]:
        if sum(time > start for time in function.times) > _PERIODS:
            # Fixed periods keep the line still from one refresh to the next.
            period = math.ceil((end - start) / _PERIODS)
            function = function.averaged(range(int(start // period) * period, int(end), period))
        x, y = points_of(function, start, end)
        offset = clock.offset()
        return [time + offset for time in x], y

    return Plot(
        f"{share.queue} on the nodes labelled {share.label}" if share.label else share.queue,
        "time",
        "fraction",
        [
            Line("used", "used", *points(share.used)),
            Line("guaranteed", "limit", *points(share.guaranteed)),
        ],
    )
