"""Downloading and unpacking a job's bundle (the directory sent with --ship), once per node."""

import errno
import fcntl
import select
import shutil
import signal
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from shoal.backoff import ExponentialBackoff
from shoal.errors import PeerLost, Unavailable
from shoal.node.files import NodeFiles
from shoal.protocol import environment
from shoal.protocol.blocking import Channel
from shoal.protocol.handshake import Contact
from shoal.protocol.messages import GetBundle, Launch

_POLL_INTERVAL = 0.05
_NO_ROUTE = {errno.EHOSTUNREACH, errno.ENETUNREACH}


def in_bundle(files: NodeFiles, agent: Channel, launch: Launch) -> Launch:
    """Unpack the job's shipped directory if need be, and return `launch` changed to run in it."""
    directory = files.shipped(launch.worker.job)
    staging = directory.with_suffix(".draft")
    try:
        with directory.with_suffix(".lock").open("w") as lock:
            with _unless_stopped(agent):
                fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                with _unless_stopped(agent):
                    if not directory.exists():
                        _unpack(files, launch, staging)
                        staging.rename(directory)
            finally:  # under the lock, or it could be the next worker's staging directory
                shutil.rmtree(staging, ignore_errors=True)
    except (OSError, tarfile.TarError) as error:
        raise Unavailable(f"its shipped directory could not be unpacked: {error}") from None
    variables = launch.environment | {"PWD": str(directory)}
    return replace(launch, directory=str(directory), environment=variables)


@contextmanager
def _unless_stopped(agent: Channel) -> Iterator[None]:
    """Interrupt the block, whatever it waits for, when the agent says to stop or hangs up."""
    poll = select.poll()
    poll.register(agent.socket, select.POLLIN | select.POLLRDHUP)

    def check_agent(*_: object) -> None:
        for _descriptor, events in poll.poll(0):
            if events & select.POLLRDHUP:
                raise PeerLost("ended with its node's agent")
            raise Unavailable("it was stopped before its shipped directory was ready")

    before = signal.signal(signal.SIGALRM, check_agent)
    signal.setitimer(signal.ITIMER_REAL, _POLL_INTERVAL, _POLL_INTERVAL)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    check_agent()


def _unpack(files: NodeFiles, launch: Launch, staging: Path) -> None:
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    with tempfile.TemporaryFile(dir=staging.parent) as file:
        _fetch(files, launch, file)
        with tarfile.open(fileobj=file, mode="r:") as archive:
            archive.extractall(staging, filter="data")


def _fetch(files: NodeFiles, launch: Launch, file: IO[bytes]) -> None:
    """Download the job's shipped archive from the controller into `file`.

    Connection errors are retried for ever, since the controller may be restarting.
    """
    secret, node = (launch.environment[name] for name in (environment.SECRET, environment.NODE))
    backoff = ExponentialBackoff(initial=0.05, maximum=1.0)
    while True:
        try:
            contact = Contact.read(files.contact)
            with closing(Channel.dial(contact, secret, node, launch.worker)) as controller:
                controller.download(GetBundle(), file)
            file.seek(0)
            return
        except OSError as error:
            if (
                not isinstance(error, ConnectionError | TimeoutError)
                and error.errno not in _NO_ROUTE
            ):
                raise
            file.seek(0)
            file.truncate()
        backoff.sleep()
