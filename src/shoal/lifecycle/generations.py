"""Who takes part in a job's `iterate` call, and when that changes.

A generation is a numbered list of members. A newer one replaces it in one of two ways. If all its
members live, they move on together at their next round boundary, which costs nothing. If one has
died it is *broken*, and the rest abandon their round at once. While too few workers are ready,
the newest generation has no members, and those who hold the state wait with it.
"""

import math
from operator import attrgetter

from shoal.lifecycle import recovery_stats
from shoal.lifecycle.effects import Transition
from shoal.lifecycle.state import Job, Worker
from shoal.records.jobs import Mode, WorkerState
from shoal.records.membership import Commit, Member, View

_STUCK_PATIENCE = 3.0


def regroup(step: Transition, job: Job) -> float:
    """Announce a new generation if one is due. Returns when to look again."""
    group = job.group
    if not group.is_open:
        return math.inf
    found = [
        Member(worker.slot, worker.attempt, worker.presence.ready)
        for worker in job.holding.values()
        if worker.presence.ready and worker.presence.call == group.call and worker.is_staying
    ]
    if not (found or group.members):
        return math.inf
    members = tuple(sorted(found, key=attrgetter("slot")))
    due = math.inf
    if len(members) < job.needed or _saver(job) is not None:
        members = ()
    elif not any(worker.admitted and worker.is_staying for worker in job.holding.values()):
        # Starting without a worker that is nearly there would make others load its partitions.
        staying = [worker for worker in job.holding.values() if worker.is_staying]
        ready = {member.slot for member in members}
        if group.gather_until is None:
            group.gather_until = step.now + step.settings.straggler_patience
        if step.now < group.gather_until and any(not (w.late or w.slot in ready) for w in staying):
            members, due = (), group.gather_until
    if members != group.members or (members and group.broken == group.generation):
        group.generation += 1
        group.members, group.gather_until = members, None if members else group.gather_until
        recovery_stats.resized(job, step.now, len(members))
        step.touch(job)
        for member in members:
            worker = job.workers[member.slot]
            worker.admitted, worker.late = True, False
            step.touch(job, worker)
    return due


def depart(job: Job, worker: Worker) -> None:
    """A worker's process is gone. Unless it had taken its leave, its peers may be waiting on it."""
    if not _is_left_behind(job, worker):
        if worker.admitted and not worker.presence.left:
            job.group.broken = job.group.generation
        recovery_stats.depart(job, worker)
    worker.admitted = False


def _is_left_behind(job: Job, worker: Worker) -> bool:
    """Whether the newest generation has met and gone to work without this worker."""
    group = job.group
    is_at_work = job.recovery_stats.generation == group.generation
    return is_at_work and all(member.slot != worker.slot for member in group.members)


def break_if_stuck(step: Transition, job: Job) -> float:
    """Break a generation whose members cannot reach each other. Returns when to look again.

    One member that is stuck proves little at first: it sees a death before the controller does.
    """
    group = job.group
    stuck = [job.workers[m.slot].presence.stuck == group.generation for m in group.members]
    if group.broken == group.generation or not any(stuck):
        group.stuck_until = None
        return math.inf
    if group.stuck_until is None:
        group.stuck_until = step.now + _STUCK_PATIENCE
    if step.now < group.stuck_until and not all(stuck):
        return group.stuck_until
    group.broken, group.stuck_until = group.generation, None
    group.failed_meetings += 1
    step.touch(job)
    return math.inf


def commit(step: Transition, job: Job, ending: Commit) -> None:
    group = job.group
    group.leaders.append(ending.leader)
    group.last_commit, group.is_open, group.members = ending, False, ()
    group.broken, group.saved, group.gather_until = group.generation, None, None
    group.failed_meetings = 0
    recovery_stats.next_call(job)
    for worker in job.holding.values():
        worker.admitted = False
        step.touch(job, worker)


def is_inside_call(job: Job, worker: Worker) -> bool:
    """One that has taken its leave never finished its script, even if the call is over by now."""
    return worker.presence.call == job.group.call or worker.presence.left


def view(job: Job) -> View:
    group = job.group
    held = [worker for _, worker in sorted(job.holding.items())]
    latest = max((worker.presence.worlds for worker in held), default=0)
    world = tuple(
        w.presence.world for w in held if w.presence.world and w.presence.worlds == latest
    )
    is_gang = job.spec.mode is Mode.GANG
    return View(
        call=group.call,
        last_commit=group.last_commit,
        generation=group.generation,
        members=group.members,
        broken=group.broken,
        slots=tuple(worker.slot for worker in held if worker.is_staying),
        leaving=tuple(worker.slot for worker in held if _is_leaving(worker)),
        saver=_saver(job),
        saved=group.saved,
        world=world if len(world) == job.spec.max_workers else (),
        absent=tuple(w.slot for w in held if is_gang and w.state is WorkerState.SUCCEEDED),
    )


def _is_leaving(worker: Worker) -> bool:
    return worker.stopping is not None and worker.stopping.gently


def _saver(job: Job) -> int | None:
    holders = [w for w in job.holding.values() if w.admitted and not w.presence.left]
    if any(worker.stopping is None and worker.presence.holds_state for worker in holders):
        return None
    return min((w.slot for w in holders if _is_leaving(w) and w.presence.holds_state), default=None)
