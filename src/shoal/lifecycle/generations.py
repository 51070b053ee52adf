"""The membership of a training job: which workers train together, and when that changes.

A job's script calls `iterate` or `train` one or more times. A generation is a numbered list of the
workers in such a call. A newer one replaces it in one of two ways. If all its members live, they
switch together at the end of an iteration, which costs nothing. If one has died it is *broken*, and
the rest abandon their iteration at once. While too few workers are ready, the newest generation has
no members, and the workers that have the training state wait.
"""

import math
from operator import attrgetter

from shoal.lifecycle import recovery_stats
from shoal.lifecycle.effects import Transition
from shoal.lifecycle.state import Job, Worker
from shoal.records.jobs import Mode, WorkerState
from shoal.records.membership import Commit, Member, View

_STUCK_TIMEOUT = 3.0


def regroup(transition: Transition, job: Job) -> float:
    """Form a new generation if the set of ready workers has changed, or the last one broke.

    Returns the time at which to check again.
    """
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
    if len(members) < job.needed or _slot_that_must_save(job) is not None:
        members = ()
    elif not any(worker.admitted and worker.is_staying for worker in job.holding.values()):
        # Starting without a worker that is nearly ready would make others load its data.
        staying = [worker for worker in job.holding.values() if worker.is_staying]
        ready = {member.slot for member in members}
        if group.gather_until is None:
            group.gather_until = transition.now + transition.settings.straggler_patience
        if transition.now < group.gather_until and any(
            not (w.late or w.slot in ready) for w in staying
        ):
            members, due = (), group.gather_until
    if members != group.members or (members and group.broken == group.generation):
        group.generation += 1
        group.members, group.gather_until = members, None if members else group.gather_until
        recovery_stats.record_size(job, transition.now, len(members))
        transition.touch(job)
        for member in members:
            worker = job.workers[member.slot]
            worker.admitted, worker.late = True, False
            transition.touch(job, worker)
    return due


def depart(job: Job, worker: Worker) -> None:
    """Remove a dead worker from its job's training.

    Unless it had left cleanly, its peers may be blocked on it, so their generation is broken.
    """
    if not _is_left_behind(job, worker):
        if worker.admitted and not worker.presence.left:
            job.group.broken = job.group.generation
        recovery_stats.depart(job, worker)
    worker.admitted = False


def _is_left_behind(job: Job, worker: Worker) -> bool:
    """Return whether the newest generation has begun training without this worker."""
    group = job.group
    is_training = job.recovery_stats.generation == group.generation
    return is_training and all(member.slot != worker.slot for member in group.members)


def break_if_stuck(transition: Transition, job: Job) -> float:
    """Break a generation whose members cannot reach each other. Returns when to check again.

    Unless all members report being stuck, this waits a few seconds first: a worker notices a peer's
    death before the controller does.
    """
    group = job.group
    stuck = [job.workers[m.slot].presence.stuck == group.generation for m in group.members]
    if group.broken == group.generation or not any(stuck):
        group.stuck_until = None
        return math.inf
    if group.stuck_until is None:
        group.stuck_until = transition.now + _STUCK_TIMEOUT
    if transition.now < group.stuck_until and not all(stuck):
        return group.stuck_until
    group.broken, group.stuck_until = group.generation, None
    group.failed_syncs += 1
    transition.touch(job)
    return math.inf


def commit(transition: Transition, job: Job, ending: Commit) -> None:
    """End the job's current `iterate` or `train` call, and reset the membership for the next."""
    group = job.group
    group.leaders.append(ending.leader)
    group.last_commit, group.is_open, group.members = ending, False, ()
    group.broken, group.saved, group.gather_until = group.generation, None, None
    group.failed_syncs = 0
    recovery_stats.next_call(job)
    for worker in job.holding.values():
        worker.admitted = False
        transition.touch(job, worker)


def is_inside_call(job: Job, worker: Worker) -> bool:
    """Return whether the worker is in the middle of an `iterate` or `train` call.

    One that left a call on request never finished its script, even if that call is over.
    """
    return worker.presence.call == job.group.call or worker.presence.left


def view(job: Job) -> View:
    """Build the description of a job's membership that is sent to all its workers."""
    group = job.group
    held = [worker for _, worker in sorted(job.holding.items())]
    latest = max((worker.presence.worlds for worker in held), default=0)
    world = tuple(
        w.presence.world for w in held if w.presence.world and w.presence.worlds == latest
    )
    is_gang = job.spec.mode is Mode.GANG
    staying: dict[str, list[int]] = {}
    for worker in held:
        if worker.is_staying:
            staying.setdefault(worker.node, []).append(worker.slot)
    return View(
        call=group.call,
        last_commit=group.last_commit,
        generation=group.generation,
        members=group.members,
        broken=group.broken,
        slots=tuple(slot for slots in staying.values() for slot in slots),
        leaving=tuple(worker.slot for worker in held if _is_leaving(worker)),
        saver=_slot_that_must_save(job),
        saved=group.saved,
        world=world if len(world) == job.spec.max_workers else (),
        absent=tuple(w.slot for w in held if is_gang and w.state is WorkerState.SUCCEEDED),
    )


def _is_leaving(worker: Worker) -> bool:
    return worker.stopping is not None and worker.stopping.gently


def _slot_that_must_save(job: Job) -> int | None:
    """Return the leaving worker that must checkpoint, if no staying one has the training state."""
    holders = [w for w in job.holding.values() if w.admitted and not w.presence.left]
    if any(worker.stopping is None and worker.presence.holds_state for worker in holders):
        return None
    return min((w.slot for w in holders if _is_leaving(w) and w.presence.holds_state), default=None)
