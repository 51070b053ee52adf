"""Running a replica to its end: alone under plain `python`, or as a member of a job."""

import itertools
import sys
import threading
import traceback
from contextlib import ExitStack

import numpy as np

from shoal.errors import InvalidArgument
from shoal.protocol import messages
from shoal.protocol.blocking import Channel
from shoal.protocol.handshake import Rejected
from shoal.records.jobs import Mode, Progress
from shoal.training.checkpoint.async_checkpointer import AsyncCheckpointer, checkpoint_on_exit
from shoal.training.checkpoint.in_directory import DirectoryCheckpoints
from shoal.training.context import UserFault, fixed_threads, is_inside_user_function
from shoal.training.controller_client import ControllerClient, controller_client_for
from shoal.training.elastic.membership import Membership
from shoal.training.partitions import PartitionCache
from shoal.training.replica import Replica, Snapshot, StateSignature, StateVersion, TrainingOptions
from shoal.training.worker_environment import (
    WorkerEnvironment,
    independent_worker,
    worker_environment,
)
from shoal.training.worker_group import WorkerGroup
from shoal.util.notices import warn

_LONGEST_TRACEBACK = 64 << 10
_LARGEST_HEAP_BLOCK = 31 << 20

_calls_alone = itertools.count()
_in_job_call = threading.Lock()


def drive(schedule: TrainingOptions, replica: Replica) -> bool:
    """Return, with the replica at the call's result, whether this process is the leader."""
    if is_inside_user_function():
        raise InvalidArgument("iterate or train cannot be called from inside one of its functions.")
    place = worker_environment()
    # glibc gives the top of its heap back once twice the largest block that it has unmapped lies
    # free there. Without this one, every round would fault its temporaries' pages in anew.
    np.empty(_LARGEST_HEAP_BLOCK, np.uint8)
    try:
        with fixed_threads(schedule.threads):
            if place is not None:
                return _run_in_job(place, schedule, replica)
            _run_alone(schedule, replica)
            return True
    except UserFault as fault:
        error = fault.error
    raise error


def _run_in_job(place: WorkerEnvironment, schedule: TrainingOptions, replica: Replica) -> bool:
    if not _in_job_call.acquire(blocking=False):
        raise InvalidArgument("in a job, only one thread at a time can call iterate or train.")
    link, call = controller_client_for(place), place.next_number("calls")
    is_first = (call, place.worker.slot, place.worker.attempt) == (0, 0, 0)
    if is_first and place.mode is Mode.GANG and place.max_workers > 1:
        size = place.max_workers
        warn(
            "this job is a gang, so a failure restarts every worker from the last save. "
            f"With -n {size}:{size} the others would carry on."
        )
    try:
        return Membership(link, call, schedule, replica).run()
    except Rejected:
        raise
    except UserFault as fault:
        _fail_job(link, str(fault), fault.error)
        raise
    except Exception as error:
        _fail_job(link, f"{type(error).__name__}: {error}", error)
        raise
    finally:
        _in_job_call.release()


def _fail_job(link: ControllerClient, reason: str, error: Exception) -> None:
    text = "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:]

    def report(channel: Channel) -> None:
        channel.send(messages.Fatal(reason[:1000], text))
        channel.receive()

    link.request(report)


def _run_alone(schedule: TrainingOptions, replica: Replica) -> None:
    call = next(_calls_alone)
    team = WorkerGroup.alone(schedule.partitions)
    shelf = PartitionCache(schedule.load, schedule.seed, schedule.partitions)
    with ExitStack() as cleanup:
        snapshot = saver = None
        if schedule.checkpoint is not None:
            identity = StateSignature(schedule.partitions, schedule.seed, replica.shapes())
            folder = DirectoryCheckpoints(schedule.checkpoint, call, identity)
            snapshot = folder.read(0, schedule.iterations)
            if worker := independent_worker():
                is_over = snapshot is not None and schedule.is_over(snapshot.stamp)
                folder.claim(*worker, will_write=not is_over)
            saver = AsyncCheckpointer(replica, folder.write, schedule.checkpoint_every)
            saver.on_duty = True
            cleanup.enter_context(checkpoint_on_exit(replica, folder.write))
            cleanup.enter_context(saver)
        replica.adopt(snapshot or Snapshot(StateVersion(0, 0), replica.initial_state()))
        bar = None
        if sys.stderr is not None and sys.stderr.isatty():
            from shoal.display.progress import InlineBar

            bar = cleanup.enter_context(InlineBar())
        while (stamp := replica.stamp) and not schedule.is_over(stamp):
            if bar is not None and bar.is_due():
                limit = schedule.iterations
                bar.draw(Progress(call=call, rounds=stamp.rounds, iterations=limit, workers=1))
            replica.step(team, shelf)
        if saver is not None:
            saver.save(is_last=True)
