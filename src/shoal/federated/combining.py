"""Computing a round's reply, by reducing, broadcasting or gathering the parties' data."""

from collections.abc import Sequence

import numpy as np

from shoal.collective.addition import add
from shoal.collective.transport.base import Combine
from shoal.federated import wire
from shoal.federated.party_requests import Fault, PartyRequest, too_large
from shoal.federated.wire import Operation
from shoal.util.units import format_size

_UFUNCS: dict[int, Combine] = {
    Operation.MAX: np.maximum,
    Operation.MIN: np.minimum,
    Operation.SUM: add,
    Operation.BITWISE_AND: np.bitwise_and,
    Operation.BITWISE_OR: np.bitwise_or,
    Operation.BITWISE_XOR: np.bitwise_xor,
}


def combine(calls: Sequence[PartyRequest], max_message: int) -> bytes | Fault:
    """Return the encoded reply that every party gets, for matching requests in rank order."""
    first = calls[0]
    if first.method == wire.ALLREDUCE:
        data = _reduce(calls)
    elif first.method == wire.BROADCAST:
        data = calls[first.root].data
    elif (size := sum(len(call.data) for call in calls)) > max_message:
        return too_large(f"the gathered pieces come to {format_size(size)}", max_message)
    else:
        data = b"".join([call.data for call in calls])
    reply: bytes = wire.Reply(receive_buffer=data).SerializeToString()
    return reply


def _reduce(calls: Sequence[PartyRequest]) -> bytes:
    dtype, ufunc = wire.DTYPES[calls[0].data_type], _UFUNCS[calls[0].operation]
    total = np.frombuffer(calls[0].data, dtype).copy()
    with np.errstate(all="ignore"):
        for call in calls[1:]:
            ufunc(total, np.frombuffer(call.data, dtype), out=total)
    return total.tobytes()
