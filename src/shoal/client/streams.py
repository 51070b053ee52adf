"""This process's streams, terminal and signals, as a client lends them to a command in a job."""

import os
import select
import signal
import termios
import threading
import tty
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from shoal.protocol.execs import CHUNK_BYTES
from shoal.protocol.messages import TerminalSize

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Interrupted(BaseException):
    """A signal told this process to leave. Its argument is the signal's number."""


def leave(number: int) -> None:
    raise Interrupted(number)


@contextmanager
def raw_terminal(on_resize: Callable[[TerminalSize], None]) -> Iterator[None]:
    """Make the terminal pass on every key, report its changes of size, and restore it after."""
    if not os.isatty(0):
        yield
        return
    saved = termios.tcgetattr(0)

    def restore() -> None:
        with suppress(termios.error):  # the terminal may be gone
            termios.tcsetattr(0, termios.TCSANOW, saved)

    def resize(_: int) -> None:
        on_resize(terminal_size())

    def take(number: int) -> None:
        tty.setraw(0, termios.TCSANOW)  # which keeps what was typed ahead
        resize(number)

    def suspend(_: int) -> None:
        restore()
        os.kill(os.getpid(), signal.SIGSTOP)

    handlers = {signal.SIGWINCH: resize, signal.SIGTSTP: suspend, signal.SIGCONT: take}
    try:
        with handling(handlers | dict.fromkeys([signal.SIGUSR1, signal.SIGUSR2], leave)):
            take(0)
            yield
    finally:
        restore()


@contextmanager
def handling(handlers: Mapping[signal.Signals, Callable[[int], None]]) -> Iterator[None]:
    """Handle these signals in the block, but for those that are ignored, as under nohup."""
    with ExitStack() as cleanup:
        for each in handlers if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(each) is not signal.SIG_IGN:
                earlier = signal.signal(each, lambda got, _: handlers[signal.Signals(got)](got))
                cleanup.callback(signal.signal, each, earlier)
        yield


@contextmanager
def stdin_reader(descriptor: int = 0) -> Iterator[Callable[[], bytes]]:
    """Yield a function that reads stdin, and that takes nothing more once the block has ended."""
    over, ending = (open(end, "rb", 0) for end in os.pipe())  # noqa: SIM115

    def read() -> bytes:
        with suppress(OSError, ValueError):
            while select.select([descriptor, over.fileno()], [], [])[0] == [descriptor]:
                with suppress(BlockingIOError):
                    return os.read(descriptor, CHUNK_BYTES)
        return b""

    with over, ending:
        yield read


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def terminal_size() -> TerminalSize:
    for descriptor in (0, 1, 2):
        with suppress(termios.error):
            return TerminalSize(*termios.tcgetwinsize(descriptor))
    return TerminalSize(24, 80)
