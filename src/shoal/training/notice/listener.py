"""The notice as a framework's callback hears it, for the length of one training."""

import os

from shoal.protocol import environment
from shoal.training.notice.sigterm import SigtermFlag
from shoal.training.notice.stopping import should_stop


class Listener:
    """`should_stop()` in a job, and SIGTERM outside one. Closing it gives SIGTERM back."""

    def __init__(self) -> None:
        self._is_in_job = environment.SECRET in os.environ
        self._sigterm = SigtermFlag()
        self.take_signal()
        self.has_notice()  # from the first call on, a job gets notice in place of SIGTERM

    def has_notice(self) -> bool:
        return should_stop() if self._is_in_job else self._sigterm.is_set

    def take_signal(self) -> None:
        """Displace a handler of SIGTERM that the framework has set since."""
        if self._is_in_job:
            self._sigterm.restore()
        else:
            self._sigterm.install()

    def close(self) -> None:
        self._sigterm.restore()
