"""Fetching and unpacking a job's shipped folder, once for each node."""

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

_LOOK_INTERVAL = 0.05
_NO_ROUTE = {errno.EHOSTUNREACH, errno.ENETUNREACH}


def in_bundle(files: NodeFiles, agent: Channel, launch: Launch) -> Launch:
    """The same launch, in the unpacked folder."""
    folder = files.shipped(launch.worker.job)
    draft = folder.with_suffix(".draft")
    try:
        with folder.with_suffix(".lock").open("w") as lock:
            with _unless_stopped(agent):
                fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                with _unless_stopped(agent):
                    if not folder.exists():
                        _unpack(files, launch, draft)
                        draft.rename(folder)
            finally:  # under the lock, or it could be the next worker's draft
                shutil.rmtree(draft, ignore_errors=True)
    except (OSError, tarfile.TarError) as error:
        raise Unavailable(f"its shipped folder could not be unpacked: {error}") from None
    variables = launch.environment | {"PWD": str(folder)}
    return replace(launch, directory=str(folder), environment=variables)


@contextmanager
def _unless_stopped(agent: Channel) -> Iterator[None]:
    """Interrupt the block, whatever it waits for, when the agent says to stop or hangs up."""
    poll = select.poll()
    poll.register(agent.socket, select.POLLIN | select.POLLRDHUP)

    def look(*_: object) -> None:
        for _descriptor, events in poll.poll(0):
            if events & select.POLLRDHUP:
                raise PeerLost("ended with its node's agent")
            raise Unavailable("it was stopped before its shipped folder was ready")

    before = signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, _LOOK_INTERVAL, _LOOK_INTERVAL)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    look()


def _unpack(files: NodeFiles, launch: Launch, draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    with tempfile.TemporaryFile(dir=draft.parent) as file:
        _fetch(files, launch, file)
        with tarfile.open(fileobj=file, mode="r:") as archive:
            archive.extractall(draft, filter="data")


def _fetch(files: NodeFiles, launch: Launch, file: IO[bytes]) -> None:
    """Never gives up, since the controller may be restarting."""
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
