"""Sends without a copy, for a large collective among ranks of one host that cannot share memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from shoal.collective.transport.mesh import Mesh
from shoal.collective.transport.page_pipe import PagePipe
from shoal.collective.transport.tcp import TcpTransport

MIN_BYTES = 4 << 20  # below this, the copies cost less than the pipes and the closing messages


def is_worthwhile(mesh: Mesh, nbytes: int) -> bool:
    """Return whether to send without copies. Every rank gets the same answer."""
    return nbytes >= MIN_BYTES and mesh.on_one_host and len(mesh.hosts) == mesh.size


@contextmanager
def lending(mesh: Mesh) -> Iterator[None]:
    """Let peers read the arrays that are posted in this block straight from this rank's memory.

    Such an array must stay as it is until the peer has answered it or the block has ended; a flush
    is not enough. A rank that leaves by an error may change its arrays while peers still read. So
    each rank first says that it has read everything, and then that it stayed until all had. Without
    the second message from every peer, the block raises.
    """
    transports = [t for t in mesh.transports.values() if isinstance(t, TcpTransport)]
    try:
        for transport in transports:
            transport.pipe = PagePipe()
        yield
        mesh.flush()
    finally:
        for transport in transports:
            if transport.pipe:
                transport.pipe.close()
            transport.pipe = None
    for message in b"read", b"stayed":
        for peer in mesh.transports:
            mesh.send_message(peer, message)
        for peer in mesh.transports:
            mesh.recv_message(peer)
