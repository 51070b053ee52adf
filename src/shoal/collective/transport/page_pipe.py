"""Sending to a socket without a copy, with Linux's `vmsplice` and `splice`."""

import ctypes
import fcntl
import os
import signal
import socket

import numpy as np

_PIPE_BYTES = 1 << 20  # the most that Linux allows by default

_IoVec = ctypes.c_size_t * 2
_vmsplice = ctypes.CDLL(None).vmsplice  # which `os` lacks
_vmsplice.argtypes = ctypes.c_int, _IoVec, ctypes.c_size_t, ctypes.c_uint
_vmsplice.restype = ctypes.c_ssize_t


class PagePipe:
    """A pipe through which one socket is given references to memory, in place of copies.

    The peer gets what the memory holds when it reads, which may be long after `send` has returned.
    Where the system refuses, as some sandboxes do, the data is copied as usual.
    """

    def __init__(self) -> None:
        self._ends: tuple[int, ...] = ()
        self._held = 0  # how much of the data that is being sent is in the pipe
        # `splice` has no MSG_NOSIGNAL, and some builds of Python lack it.
        if signal.getsignal(signal.SIGPIPE) == signal.SIG_IGN and hasattr(os, "splice"):
            try:
                self._ends = os.pipe()
                fcntl.fcntl(self._ends[1], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            except OSError:
                self.close()

    def send(self, sock: socket.socket, data: memoryview) -> int:
        """Act as `sock.send` does. The next call must pass the rest of `data`, if any is left."""
        if self._ends:
            if not self._held:
                span = _IoVec(np.frombuffer(data, np.uint8).ctypes.data, len(data))
                self._held = _vmsplice(self._ends[1], span, 1, os.SPLICE_F_NONBLOCK)
            if self._held > 0:
                try:
                    sent = os.splice(self._ends[0], sock.fileno(), self._held)
                except BlockingIOError:
                    raise
                except OSError:
                    pass  # if the connection is at fault, `sock.send` says so
                else:
                    self._held -= sent
                    return sent
            self.close()
        return sock.send(data, socket.MSG_NOSIGNAL)

    def close(self) -> None:
        ends, self._ends = self._ends, ()
        for end in ends:
            os.close(end)
