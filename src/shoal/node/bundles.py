"""Fetching and unpacking a job's shipped folder, once for each node."""

import fcntl
import select
import shutil
import tarfile
import tempfile
from contextlib import closing
from typing import IO

from msgspec.structs import replace

from shoal.backoff import ExponentialBackoff
from shoal.errors import PeerLost, Unavailable
from shoal.node.files import NodeFiles
from shoal.protocol import environment
from shoal.protocol.blocking import Channel
from shoal.protocol.handshake import Contact
from shoal.protocol.messages import GetBundle, Launch


def in_bundle(files: NodeFiles, agent: Channel, launch: Launch) -> Launch:
    """The same launch, in the unpacked folder."""
    folder = files.shipped(launch.worker.job)
    draft = folder.with_suffix(".draft")
    try:
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                with tempfile.TemporaryFile(dir=folder.parent) as file:
                    _fetch(files, agent, launch, file)
                    with tarfile.open(fileobj=file, mode="r:") as archive:
                        archive.extractall(draft, filter="data")
                draft.rename(folder)
    except (OSError, tarfile.TarError) as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise Unavailable(f"its shipped folder could not be unpacked: {error}") from None
    variables = launch.environment | {"PWD": str(folder)}
    return replace(launch, directory=str(folder), environment=variables)


def _fetch(files: NodeFiles, agent: Channel, launch: Launch, file: IO[bytes]) -> None:
    """Tries for as long as the agent lives, since the controller may be restarting."""
    secret, node = (launch.environment[name] for name in (environment.SECRET, environment.NODE))
    backoff = ExponentialBackoff(initial=0.05, maximum=1.0)
    hang_up = select.poll()
    hang_up.register(agent.socket, select.POLLRDHUP)
    while True:
        try:
            contact = Contact.read(files.contact)
            with closing(Channel.dial(contact, secret, node, launch.worker)) as controller:
                controller.download(GetBundle(), file)
            file.seek(0)
            return
        except (ConnectionError, TimeoutError):
            file.seek(0)
            file.truncate()
        if hang_up.poll(backoff.next_delay() * 1000):
            raise PeerLost("ended with its node's agent")
