"""The parser of signals' names."""

import re
import signal

from shoal.errors import InvalidArgument


def parse_signal(given: int | str) -> int:
    """Return the number of a signal that is given as in `USR1`, `SIGUSR1`, `usr1` or `10`."""
    name = str(given).upper()
    if re.fullmatch("[0-9]{1,3}", name) and 0 < int(name) < signal.NSIG:
        return int(name)
    try:
        return signal.Signals["SIG" + name.removeprefix("SIG")].value
    except KeyError:
        raise InvalidArgument(
            f"there is no signal {given!r}. Give a name or a number, as in USR1 or 10."
        ) from None
