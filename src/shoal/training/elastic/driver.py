"""Opens a call of the elastic core, in a single process or as a worker of a job."""

import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from shoal.errors import InvalidArgument
from shoal.protocol import messages
from shoal.protocol.blocking import Channel
from shoal.protocol.handshake import Rejected
from shoal.records.jobs import Mode
from shoal.training.calls import CallHistory
from shoal.training.context import UserFault, is_inside_user_function
from shoal.training.controller_client import ControllerClient, controller_client_for
from shoal.training.elastic.call import Call
from shoal.training.elastic.local_call import LocalCall
from shoal.training.elastic.membership import Membership
from shoal.training.given_up import leaving_if_given_up
from shoal.training.replica import Replica, StateSignature, TrainingOptions
from shoal.training.worker_environment import WorkerEnvironment, worker_environment
from shoal.util.notices import warn

_LONGEST_TRACEBACK = 64 << 10
_LARGEST_HEAP_BLOCK = 31 << 20

_calls_alone = CallHistory()
_in_job_call = threading.Lock()
_job_call_unfinished = threading.Event()


@contextmanager
def open_call(options: TrainingOptions, replica: Replica) -> Iterator[Call]:
    """Yield the call that trains `replica`. An exception in the block leaves it unfinished."""
    if is_inside_user_function():
        raise InvalidArgument(
            "iterate, train or a Run cannot be called from inside one of its functions or steps."
        )
    env = worker_environment()
    # glibc gives the top of its heap back once twice the largest block that it has unmapped lies
    # free there. Without this one, every iteration would page its temporaries in again.
    np.empty(_LARGEST_HEAP_BLOCK, np.uint8)
    signature = StateSignature(options.partitions, options.seed, replica.shapes())
    with ExitStack() as stack:
        call: Call
        if env is None:
            number = stack.enter_context(_calls_alone.numbered(options, signature))
            call = LocalCall(number, signature, options, replica)
            stack.enter_context(call.resources)
        else:
            follows_unfinished = stack.enter_context(_job_call())
            stack.enter_context(leaving_if_given_up(env.worker.slot))
            client, number = controller_client_for(env), env.next_number("calls")
            _warn_of_gang(env, number)
            call = Membership(client, number, signature, options, replica, follows_unfinished)
            stack.enter_context(call.resources).enter_context(_failing_job(client))
        call.enter()
        yield call


@contextmanager
def _job_call() -> Iterator[bool]:
    """Mark the block as this worker's current call. Yield whether an earlier one was cut short."""
    if not _in_job_call.acquire(blocking=False):
        raise InvalidArgument("in a job, only one iterate, train or Run at a time can be open.")
    try:
        yield _job_call_unfinished.is_set()
    except BaseException:
        _job_call_unfinished.set()
        raise
    finally:
        _in_job_call.release()


def _warn_of_gang(env: WorkerEnvironment, call: int) -> None:
    is_first = (call, env.worker.slot, env.worker.attempt) == (0, 0, 0)
    if is_first and env.mode is Mode.GANG and env.max_workers > 1:
        size = env.max_workers
        warn(
            "this job is a gang, so a failure restarts every worker from the last checkpoint. "
            f"With -n {size}:{size} the others would carry on."
        )


@contextmanager
def _failing_job(client: ControllerClient) -> Iterator[None]:
    """Report an error in the block to the controller, which fails the job without restarts."""
    try:
        yield
    except Rejected:
        raise
    except UserFault as fault:
        _fail_job(client, str(fault), fault.error)
        raise
    except Exception as error:
        _fail_job(client, f"{type(error).__name__}: {error}", error)
        raise


def _fail_job(client: ControllerClient, reason: str, error: Exception) -> None:
    text = "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:]

    def report(channel: Channel) -> None:
        channel.send(messages.Fatal(reason[:1000], text))
        channel.receive()

    client.request(report)
