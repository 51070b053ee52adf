"""Runs one `iterate` or `train` call, in a single process or as a worker of a job."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from shoal.errors import InvalidArgument
from shoal.protocol import messages
from shoal.protocol.blocking import Channel
from shoal.protocol.handshake import Rejected
from shoal.records.jobs import Mode, Progress
from shoal.training.calls import CallHistory
from shoal.training.checkpoint.async_checkpointer import (
    AsyncCheckpointer,
    checkpoint_on_exit,
    write_last,
)
from shoal.training.checkpoint.in_directory import DirectoryCheckpoints
from shoal.training.context import UserFault, fixed_threads, is_inside_user_function
from shoal.training.controller_client import ControllerClient, controller_client_for
from shoal.training.elastic.membership import Membership
from shoal.training.given_up import leaving_if_given_up
from shoal.training.partitions import PartitionCache
from shoal.training.replica import Replica, StateSignature, TrainingOptions
from shoal.training.worker_environment import (
    WorkerEnvironment,
    independent_worker,
    worker_environment,
)
from shoal.training.worker_group import WorkerGroup
from shoal.util.notices import warn

_LONGEST_TRACEBACK = 64 << 10
_LARGEST_HEAP_BLOCK = 31 << 20

_calls_alone = CallHistory()
_in_job_call = threading.Lock()
_job_call_unfinished = threading.Event()


def run_replica(
    options: TrainingOptions, replica: Replica, finish: Callable[[], object] = lambda: None
) -> bool:
    """Run `replica` until it holds the final state. Return whether this process is the leader.

    The leader then calls `finish`. The call counts as unfinished until that has returned.
    """
    if is_inside_user_function():
        raise InvalidArgument("iterate or train cannot be called from inside one of its functions.")
    env = worker_environment()
    # glibc gives the top of its heap back once twice the largest block that it has unmapped lies
    # free there. Without this one, every iteration would page its temporaries in again.
    np.empty(_LARGEST_HEAP_BLOCK, np.uint8)
    try:
        with fixed_threads(options.threads), ExitStack() as call:
            is_leader = True
            if env is None:
                signature = StateSignature(options.partitions, options.seed, replica.shapes())
                number = call.enter_context(_calls_alone.numbered(options, signature))
                _run_alone(number, signature, options, replica)
            else:
                follows_unfinished = call.enter_context(_job_call())
                with leaving_if_given_up(env.worker.slot):
                    is_leader = _run_in_job(env, options, replica, follows_unfinished)
            if is_leader:
                finish()
            return is_leader
    except UserFault as fault:
        error = fault.error
    raise error


@contextmanager
def _job_call() -> Iterator[bool]:
    """Mark the block as this worker's current call. Yield whether an earlier one was cut short."""
    if not _in_job_call.acquire(blocking=False):
        raise InvalidArgument("in a job, only one thread at a time can call iterate or train.")
    try:
        yield _job_call_unfinished.is_set()
    except BaseException:
        _job_call_unfinished.set()
        raise
    finally:
        _in_job_call.release()


def _run_in_job(
    env: WorkerEnvironment, options: TrainingOptions, replica: Replica, follows_unfinished: bool
) -> bool:
    client, call = controller_client_for(env), env.next_number("calls")
    is_first = (call, env.worker.slot, env.worker.attempt) == (0, 0, 0)
    if is_first and env.mode is Mode.GANG and env.max_workers > 1:
        size = env.max_workers
        warn(
            "this job is a gang, so a failure restarts every worker from the last checkpoint. "
            f"With -n {size}:{size} the others would carry on."
        )
    try:
        return Membership(client, call, options, replica).run(follows_unfinished)
    except Rejected:
        raise
    except UserFault as fault:
        _fail_job(client, str(fault), fault.error)
        raise
    except Exception as error:
        _fail_job(client, f"{type(error).__name__}: {error}", error)
        raise


def _fail_job(client: ControllerClient, reason: str, error: Exception) -> None:
    """Report a fatal error to the controller, which fails the job without restarting workers."""
    text = "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:]

    def report(channel: Channel) -> None:
        channel.send(messages.Fatal(reason[:1000], text))
        channel.receive()

    client.request(report)


def _run_alone(
    call: int, signature: StateSignature, options: TrainingOptions, replica: Replica
) -> None:
    group = WorkerGroup.alone(options.partitions)
    cache = PartitionCache(options.load, options.seed, options.partitions)
    with ExitStack() as cleanup:
        snapshot = directory = None
        if options.checkpoint is not None:
            directory = DirectoryCheckpoints(options.checkpoint, call, signature)
            snapshot = directory.read(0, options.iterations)
            if worker := independent_worker():
                is_over = snapshot is not None and options.is_over(snapshot.version)
                directory.register_writer(*worker, will_write=not is_over)
            checkpointer = AsyncCheckpointer(replica, directory.write, options.checkpoint_every)
            checkpointer.is_periodic = True
            cleanup.enter_context(checkpoint_on_exit(replica, directory.write))
            cleanup.enter_context(checkpointer)
        replica.load_snapshot(replica.starting_point(snapshot, 0))
        resumed = snapshot.version.rounds if snapshot else 0
        del snapshot  # or a copy of the state would stay in memory
        bar = None
        if sys.stderr is not None and sys.stderr.isatty():
            from shoal.display.progress import InlineBar

            bar = cleanup.enter_context(InlineBar())
        while (version := replica.version) and not options.is_over(version):
            if bar is not None and bar.is_due():
                limit = options.iterations
                bar.draw(Progress(call=call, rounds=version.rounds, iterations=limit, workers=1))
            replica.step(group, cache)
        if directory is not None:
            write_last(replica, partial(directory.write_result, resumed=resumed))
