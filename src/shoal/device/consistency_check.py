"""The check that all ranks made the same call, before that call is split into chunks.

The host communicator compares chunks only. Ranks whose arrays differ in length would agree on the
first ones, change their arrays, and fall out of step at the last. So whole calls are compared.
"""

import struct
from typing import Any

import numpy as np

from shoal.collective.transport.waiting import format_ranks
from shoal.errors import Mismatch

_VERSION = b"shoal device 1"
# An odd size, so that a rank in an allgather of its own all but surely differs in shape.
_MESSAGE = struct.Struct(f"!{len(_VERSION)}sQ487s")


def check_consistency(host: Any, text: str, length: int = 0) -> list[int]:
    """Return every rank's `length` if all pass the same `text`, or raise `Mismatch` on all."""
    mine = np.frombuffer(_MESSAGE.pack(_VERSION, length, text.encode(errors="replace")), np.uint8)
    try:
        messages = [_MESSAGE.unpack(row.tobytes()) for row in host.allgather(mine)]
    except Mismatch as error:
        raise Mismatch(
            f"{error}\nRank {host.rank}'s allgather of {mine.size} bytes is how a "
            f"DeviceCommunicator opens {text}."
        ) from None
    sides: dict[str, list[int]] = {}
    for rank, (version, _, theirs) in enumerate(messages):
        call = theirs.rstrip(b"\0").decode(errors="replace")
        sides.setdefault(call if version == _VERSION else "another call", []).append(rank)
    if len(sides) > 1:
        listing = "".join(f"\n  {format_ranks(ranks)}: {call}" for call, ranks in sides.items())
        raise Mismatch(
            f"the ranks disagree. All must make the same calls, in the same order:{listing}"
        )
    return [length for _, length, _ in messages]
