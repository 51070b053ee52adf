"""Runs one `iterate` or `train` call, in a single process or as a worker of a job."""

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


def run_replica(options: TrainingOptions, replica: Replica) -> bool:
    """Run `replica` until it holds the final state. Return whether this process is the leader."""
    if is_inside_user_function():
        raise InvalidArgument("iterate or train cannot be called from inside one of its functions.")
    env = worker_environment()
    # glibc gives the top of its heap back once twice the largest block that it has unmapped lies
    # free there. Without this one, every iteration would page its temporaries in again.
    np.empty(_LARGEST_HEAP_BLOCK, np.uint8)
    try:
        with fixed_threads(options.threads):
            if env is not None:
                return _run_in_job(env, options, replica)
            _run_alone(options, replica)
            return True
    except UserFault as fault:
        error = fault.error
    raise error


def _run_in_job(env: WorkerEnvironment, options: TrainingOptions, replica: Replica) -> bool:
    if not _in_job_call.acquire(blocking=False):
        raise InvalidArgument("in a job, only one thread at a time can call iterate or train.")
    client, call = controller_client_for(env), env.next_number("calls")
    is_first = (call, env.worker.slot, env.worker.attempt) == (0, 0, 0)
    if is_first and env.mode is Mode.GANG and env.max_workers > 1:
        size = env.max_workers
        warn(
            "this job is a gang, so a failure restarts every worker from the last checkpoint. "
            f"With -n {size}:{size} the others would carry on."
        )
    try:
        return Membership(client, call, options, replica).run()
    except Rejected:
        raise
    except UserFault as fault:
        _fail_job(client, str(fault), fault.error)
        raise
    except Exception as error:
        _fail_job(client, f"{type(error).__name__}: {error}", error)
        raise
    finally:
        _in_job_call.release()


def _fail_job(client: ControllerClient, reason: str, error: Exception) -> None:
    """Report a fatal error to the controller, which fails the job without restarting workers."""
    text = "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:]

    def report(channel: Channel) -> None:
        channel.send(messages.Fatal(reason[:1000], text))
        channel.receive()

    client.request(report)


def _run_alone(options: TrainingOptions, replica: Replica) -> None:
    call = next(_calls_alone)
    group = WorkerGroup.alone(options.partitions)
    cache = PartitionCache(options.load, options.seed, options.partitions)
    with ExitStack() as cleanup:
        snapshot = checkpointer = None
        if options.checkpoint is not None:
            signature = StateSignature(options.partitions, options.seed, replica.shapes())
            directory = DirectoryCheckpoints(options.checkpoint, call, signature)
            snapshot = directory.read(0, options.iterations)
            if worker := independent_worker():
                is_over = snapshot is not None and options.is_over(snapshot.version)
                directory.register_writer(*worker, will_write=not is_over)
            checkpointer = AsyncCheckpointer(replica, directory.write, options.checkpoint_every)
            checkpointer.is_periodic = True
            cleanup.enter_context(checkpoint_on_exit(replica, directory.write))
            cleanup.enter_context(checkpointer)
        replica.load_snapshot(snapshot or Snapshot(StateVersion(0, 0), replica.initial_state()))
        bar = None
        if sys.stderr is not None and sys.stderr.isatty():
            from shoal.display.progress import InlineBar

            bar = cleanup.enter_context(InlineBar())
        while (version := replica.version) and not options.is_over(version):
            if bar is not None and bar.is_due():
                limit = options.iterations
                bar.draw(Progress(call=call, rounds=version.rounds, iterations=limit, workers=1))
            replica.step(group, cache)
        if checkpointer is not None:
            checkpointer.save(is_last=True)
