"""The memory segment that two ranks share, with one ring buffer of slots in each direction.

The segment is a memfd, which the second rank opens through /proc. It never has a name, so the
kernel frees it when both ranks have exited, even if they were killed.
"""

import ctypes
import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from shoal.collective.transport.semaphore import SEMAPHORE_BYTES, Semaphore

SLOTS = 8
# Slots are handed back in batches, so most messages touch one semaphore instead of two.
BATCH = 4

OFFER = struct.Struct("!QQQ")  # pid, descriptor, inode
NO_OFFER = bytes(OFFER.size)

# Half way into a page, far from where large arrays start: on AMD's CPUs, memcpy is several times
# slower between addresses that are almost, but not quite, equal modulo 4096.
_FIRST_SLOT = 2048
_LARGEST_SLOT = 256 << 10
_SMALLEST_SLOT = 8 << 10
_BYTES_PER_RANK = 8 << 20
_MFD_CLOEXEC = 1


def slot_bytes_for(ranks: int) -> int:
    """Return the slot size for `ranks` ranks on a host.

    The size is a power of two, and smaller for more ranks, so that memory per rank stays bounded.
    """
    fits = _BYTES_PER_RANK // (SLOTS * ranks)
    return min(max(1 << fits.bit_length() >> 1, _SMALLEST_SLOT), _LARGEST_SLOT)


class RingBuffer:
    """The shared-memory slots for one direction between two ranks, and their two semaphores.

    `filled` counts slots to read, and `freed` counts batches of slots to write.
    """

    def __init__(self, memory: mmap.mmap, direction: int, slot_bytes: int) -> None:
        self.memory = memory
        self.slot_bytes = slot_bytes
        self.filled = Semaphore(memory, 2 * direction * SEMAPHORE_BYTES)
        self.freed = Semaphore(memory, (2 * direction + 1) * SEMAPHORE_BYTES)
        first = _FIRST_SLOT + direction * SLOTS * slot_bytes
        self.offsets = [first + slot * slot_bytes for slot in range(SLOTS)]


RingBuffers = tuple[RingBuffer, RingBuffer]  # outgoing, incoming


@contextmanager
def offer_segment(slot_bytes: int) -> Iterator[tuple[bytes, RingBuffers | None]]:
    """Create a shared segment, and yield the offer by which a peer opens it, and its ring buffers.

    The offer is valid inside the block. It is `NO_OFFER` if the memory cannot be allocated.
    """
    with ExitStack() as stack:
        rings: RingBuffers | None
        try:
            fd = _create_memfd()
            stack.callback(os.close, fd)
            # Taking the pages now turns a shortage into an error here, not a SIGBUS later.
            os.posix_fallocate(fd, 0, _segment_bytes(slot_bytes))
            rings = _map(fd, slot_bytes, outgoing=0)
            for ring in rings:
                ring.filled.initialize(0)
                ring.freed.initialize(SLOTS // BATCH - 1)  # the first read adds the last
            offer = OFFER.pack(os.getpid(), fd, os.fstat(fd).st_ino)
        except OSError:
            offer, rings = NO_OFFER, None
        yield offer, rings


def accept_segment(offer: bytes, slot_bytes: int) -> RingBuffers | None:
    """Map the shared memory that a peer offered, or return None if that is not possible."""
    if offer == NO_OFFER:
        return None
    pid, fd, inode = OFFER.unpack(offer)
    try:
        with open(f"/proc/{pid}/fd/{fd}", "r+b", buffering=0) as file:
            # The peer may have given up since, and the number may now mean another file.
            status = os.fstat(file.fileno())
            if (status.st_ino, status.st_size) != (inode, _segment_bytes(slot_bytes)):
                return None
            return _map(file.fileno(), slot_bytes, outgoing=1)
    except OSError:
        return None


def _create_memfd() -> int:
    # Not `os.memfd_create`, which conda's builds of Python lack. So does glibc before 2.27.
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create is None or (fd := int(create(b"shoal", _MFD_CLOEXEC))) < 0:
        raise OSError("cannot create a memfd")
    return fd


def _segment_bytes(slot_bytes: int) -> int:
    return _FIRST_SLOT + 2 * SLOTS * slot_bytes


def _map(fd: int, slot_bytes: int, outgoing: int) -> RingBuffers:
    memory = mmap.mmap(fd, _segment_bytes(slot_bytes))
    return RingBuffer(memory, outgoing, slot_bytes), RingBuffer(memory, 1 - outgoing, slot_bytes)
