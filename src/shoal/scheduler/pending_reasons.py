"""Explanations of why a job is pending, based on the same checks that the scheduler applies."""

import math
from collections.abc import Callable, Sequence
from itertools import islice, takewhile

from shoal.records.scheduling import Why
from shoal.resources import Resources
from shoal.scheduler.allocate.backfill_reservations import BackfillReservation
from shoal.scheduler.forecast import Outlook
from shoal.scheduler.model import Request, Victim
from shoal.scheduler.state.node_partition import NodePartition
from shoal.scheduler.state.queue_state import QueueState, user_cap
from shoal.scheduler.state.records import SchedulerJob
from shoal.scheduler.state.scheduler_state import SchedulerState
from shoal.util.units import counted, format_duration

_MAX_AHEAD = 100  # the most jobs ahead that are listed


def explain(
    state: SchedulerState,
    job: SchedulerJob,
    obstacle: str | None,
    reservations: Sequence[BackfillReservation],
    observed: Sequence[Victim],
    forecast: Callable[[], Outlook],
    now: float,
) -> Why:
    """Return why the job is pending, which jobs are ahead of it, and when it should start.

    `obstacle` is why it could never run, if so. `reservations` are the backfill reservations in its
    `awaited_partition`, and `observed` the workers that only `observe_only` keeps from preemption.
    """
    request, home, partition = job.request, state.home(job), awaited_partition(state, job)
    if not job.at_most:
        if job.workers:
            message = (
                f"it has resources for {counted(len(job.workers), 'worker')} and needs no more."
            )
            return Why(reason="running", message=message)
        return Why(reason="idle", message="it asks for no workers at the moment.")
    more = "more " if job.workers else ""
    asks = f"it needs {counted(job.at_least, more + 'worker')} of {request.resources}"
    if job.spread:
        asks += f" ({job.spread})"
    if request.node_choice:
        asks += f", {request.node_choice}"
    if job.is_growing:
        running = counted(len(job.workers), "worker")
        asks = f"it runs on {running} and could use {job.at_most} more of {request.resources}"
    if obstacle and not job.workers:
        return Why(reason="never_fits", message=obstacle)
    if job.nomination:
        leaving = [
            w for node in job.nomination for w in node.workers.values() if w.leaves_by < math.inf
        ]
        jobs = _name_jobs([worker.job.request.job for worker in leaving])
        due = max(now, forecast().start)
        message = f"{asks}. The resources are reserved for it" + (
            f" while {jobs} must leave" if jobs else ""
        )
        return Why(
            reason="preempting",
            message=f"{message}.{_estimate_sentence(job, due, now)}",
            estimated_start=due if due < math.inf else None,
        )

    reason, obstacle = _blocking_limit(state, partition, job) or _shortage(
        partition, job, reservations
    )
    outlook = forecast()
    ahead, count = outlook.ahead, len(outlook.ahead)
    if not outlook.is_complete:
        ahead = list(dict.fromkeys(ahead + _first_in_order(home, job, reservations)))
        count = max(len(ahead), home.leaf(job).pending_jobs.count_before(job))
    message = f"{asks}, but {obstacle}."
    if count:
        jobs = f"{'' if outlook.is_complete else 'At least '}{counted(count, 'job')}"
        message += f" {jobs} {'is' if count == 1 else 'are'} ahead of it."
    if victims := [victim.allocation.job for victim in observed if victim.for_job == request.job]:
        message += (
            f" As preemption only observes, it does not get the {counted(len(victims), 'worker')} "
            f"of {_name_jobs(victims)} that would be stopped for it."
        )
    elif partition is not home:
        message += f" It fits only on the nodes labelled {partition.label!r}, which it may borrow."
    elif reason == "resources" and (remark := _why_borrowers_stay(state, partition, job)):
        message += f" {remark}."
    due = max(now, outlook.start)
    condition = ", if jobs run to their time limits and no more are submitted"
    return Why(
        reason=reason,
        message=message + _estimate_sentence(job, due, now, condition),
        jobs_ahead=ahead[:_MAX_AHEAD],
        estimated_start=due if due < math.inf else None,
    )


def pending_reasons(
    state: SchedulerState, obstacle: Callable[[Request], str | None]
) -> dict[str, str]:
    """Return the `reason` of the pending jobs, quickly enough to list thousands.

    In each queue, the first job that no limit blocks waits for resources, and the rest their turn.
    Jobs that are left out wait their turn too.
    """
    state.refresh()
    reasons: dict[str, str] = {}
    for partition in state.partitions.values():
        for queue_state in partition.queue_states.values():
            pending, unblocked = queue_state.pending_jobs, "resources"
            for _, head in pending.heads:
                if obstacle(head.request):
                    first = rest = "never_fits"
                elif limit := _blocking_limit(state, awaited_partition(state, head), head):
                    first = rest = limit[0]
                else:
                    first, rest, unblocked = unblocked, "turn", "turn"
                reasons[head.request.job] = first
                job = head
                while rest != "turn" and (behind := pending.next_in_class(job)):
                    job = behind[1]
                    reasons[job.request.job] = rest
    return reasons


def awaited_partition(state: SchedulerState, job: SchedulerJob) -> NodePartition:
    """Return the job's own partition or, if that is too small for it, one that it could borrow."""
    home = state.home(job)
    state.refresh()
    partitions = (home, *state.lenders(job.request.label))
    return next((one for one in partitions if one.capacity(job) >= job.at_least), home)


def would_be_preempted(job: str, observed: Sequence[Victim]) -> str:
    """Return a sentence, after a space, on the job's workers among the `observed` victims."""
    if not (for_jobs := [victim.for_job for victim in observed if victim.allocation.job == job]):
        return ""
    return (
        f" If preemption did not only observe, it would lose {counted(len(for_jobs), 'worker')} "
        f"to {_name_jobs(for_jobs)}."
    )


def _blocking_limit(
    state: SchedulerState, partition: NodePartition, job: SchedulerJob
) -> tuple[str, str] | None:
    """Return the limit that blocks the job as (reason code, text), or None."""
    leaf, size, user = partition.leaf(job), job.request.resources, job.request.user
    if (capacity := partition.capacity(job)) < job.at_least:
        down = sorted(name for name, node in partition.nodes.items() if not node.usable)
        text = f"the usable nodes could hold only {capacity}"
        if job.spread:
            usable = ((n, n.spec.resources) for n in partition.nodes.values() if n.usable)
            room = job.spread.describe_room(job.room(usable))
            text = f"even when empty the usable nodes have {room}"
        if down:
            text += f"; lost, draining or not yet connected: {_first_few(down)}"
        return "nodes_unavailable", text
    if full := state.full_queue(job):
        most = counted(full.queue.max_running_jobs or 0, "job")
        return "max_running_jobs", f"queue {full.queue.path!r} may run {most} at once"
    is_home = partition is state.home(job)
    if is_home and leaf.user_headroom(job) < job.at_least:
        step = size.dominant_share(leaf.total)
        limit = min(
            leaf.user_fair_limit(user, step), user_cap(leaf.queue, user, leaf.guaranteed_share)
        )
        text = (
            f"user {user!r} holds {leaf.user_share(user):.0%} of the nodes, and the limit for one "
            f"user of queue {leaf.queue.path!r} is now {limit:.0%}"
        )
        return "user_limit", text
    for queue_state in leaf.chain:
        if not (is_home or queue_state.maximum.millicpus):
            continue  # a queue without access to these nodes may still borrow them
        left = queue_state.maximum.minus(queue_state.used)
        if queue_state.maximum != queue_state.total and size.count_in(left) < job.at_least:
            return "queue_maximum", _at_maximum(queue_state)
    return None


def _shortage(
    partition: NodePartition, job: SchedulerJob, reservations: Sequence[BackfillReservation]
) -> tuple[str, str]:
    """Return (reason code, text) for a pending job that no limit blocks."""
    nodes = [node for node in partition.nodes.values() if node.usable]
    room = job.room((node, node.free) for node in nodes)
    if (fits := job.placeable(room)) < job.at_least:
        free = Resources.total_of(node.free.at_least_zero() for node in nodes)
        where = f"the nodes labelled {partition.label!r}" if partition.label else "the nodes"
        has = job.spread.describe_room(room) if job.spread else f"room for {fits}"
        text = f"{where} have {has} now (free: {free}; in all: {partition.total})"
        return "resources", text
    if reservers := [
        *partition.nominees,
        *(reservation.job for reservation in reservations if reservation.job is not job),
    ]:
        jobs = _name_jobs([other.request.job for other in reservers])
        return "reserved", f"the free resources are reserved for {jobs}"
    for queue_state in partition.leaf(job).chain:
        if queue_state.maximum != queue_state.total:
            text = f"{_at_maximum(queue_state)}, and the rest is reserved for an earlier job"
            return "queue_maximum", text
    return "turn", "its turn has not come"


def _why_borrowers_stay(state: SchedulerState, partition: NodePartition, job: SchedulerJob) -> str:
    """Return why queues above their guarantees are not preempted for the job, or ""."""
    leaf, settings = partition.leaf(job), state.policy.preemption
    others = [
        queue_state
        for queue_state in partition.queue_states.values()
        if queue_state.jobs and queue_state is not leaf
    ]
    borrowers = [
        queue_state
        for queue_state in others
        if not queue_state.used.fits_in(queue_state.guaranteed)
    ]
    if not borrowers:
        return ""
    if not settings.enabled or settings.observe_only:
        mode = "only observes" if settings.enabled else "is off"
        return f"Other queues hold more than their guarantees, and preemption {mode}"
    if leaf.owed(job.request.resources) < job.at_least:
        return (
            f"That would take queue {leaf.queue.path!r} beyond its guarantee of {leaf.guaranteed} "
            f"(it holds {leaf.used}), so borrowers are not preempted, unless they are further "
            "beyond theirs"
        )
    if protected := [
        repr(queue_state.queue.path) for queue_state in borrowers if queue_state.queue.protected
    ]:
        return f"Borrowers in {_first_few(protected)} are protected from preemption"
    if settings.min_run_time:
        duration = format_duration(settings.min_run_time)
        return f"Borrowers can be preempted once they have run for {duration}"
    if settings.dead_zone or min(settings.total_per_round, settings.natural_termination_factor) < 1:
        return "The dead zone, total per round or termination factor limits preemption"
    return ""


def _at_maximum(queue: QueueState) -> str:
    return f"queue {queue.queue.path!r} holds {queue.used} of at most {queue.maximum}"


def _first_in_order(
    partition: NodePartition, job: SchedulerJob, reservations: Sequence[BackfillReservation]
) -> list[str]:
    """Return the first jobs that a cycle tries before this one: nominees, reservers, its leaf's."""
    ahead = list(partition.nominees)
    for others in ([one.job for one in reservations], partition.leaf(job).pending_jobs):
        ahead += islice(takewhile(lambda other: other is not job, others), _MAX_AHEAD)
    return [other.request.job for other in ahead]


def _name_jobs(jobs: list[str]) -> str:
    ids = list(dict.fromkeys(jobs))
    return f"job{'s' * (len(ids) > 1)} {_first_few(ids)}" if ids else ""


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _estimate_sentence(job: SchedulerJob, due: float, now: float, condition: str = "") -> str:
    """Return a sentence, after a space, with the estimated wait, or "" if there is none."""
    if not now < due < math.inf:
        return ""
    verb = "grow" if job.workers else "start"
    return f" It should {verb} within {format_duration(due - now)}{condition}."
