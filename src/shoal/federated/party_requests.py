"""Parsing and validating a party's request, and comparing it with another party's."""

from collections.abc import Iterable
from typing import NamedTuple

from google.protobuf.message import DecodeError
from grpc import StatusCode

from shoal.federated import wire
from shoal.federated.wire import DataType, Operation
from shoal.util.units import counted, format_size


class Fault(NamedTuple):
    """The gRPC status with which a request fails. XGBoost's own clients show the text to users."""

    code: StatusCode
    text: str


class PartyRequest(NamedTuple):
    """One party's request to the federated server, parsed from its message and headers."""

    method: str
    sequence: int
    rank: int
    data: bytes
    data_type: int = 0
    operation: int = 0
    root: int = 0
    description: str = ""  # from `wire.CALL_HEADER`
    party: bytes = b""  # from `wire.PARTY_HEADER`


def parse(method: str, message: bytes) -> PartyRequest | Fault:
    try:
        request = wire.REQUESTS[method].FromString(message)
    except DecodeError:
        text = f"{counted(len(message), 'byte')} sent to {method} cannot be read as its request."
        return Fault(StatusCode.INVALID_ARGUMENT, text)
    common = method, request.sequence_number, request.rank, request.send_buffer
    if method == wire.ALLREDUCE:
        return PartyRequest(*common, request.data_type, request.reduce_operation)
    return PartyRequest(*common, root=request.root if method == wire.BROADCAST else 0)


def validate(call: PartyRequest, parties: int, max_message: int) -> Fault | None:
    """Return what is wrong with a request taken alone, or None if it is valid."""
    if reason := _invalid_reason(call, parties):
        return Fault(StatusCode.INVALID_ARGUMENT, f"rank {call.rank} {reason}")
    if len(call.data) > max_message:
        return too_large(f"rank {call.rank} sent {format_size(len(call.data))}", max_message)
    return None


def too_large(what: str, max_message: int) -> Fault:
    return Fault(
        StatusCode.RESOURCE_EXHAUSTED,
        f"{what}, past the server's limit of {format_size(max_message)}. Raise its --max-message.",
    )


def _invalid_reason(call: PartyRequest, parties: int) -> str | None:
    if not 0 <= call.rank < parties:
        return (
            f"is out of range: the server has --parties {parties}, so ranks run from 0 to "
            f"{parties - 1}. Give the server and every party the same world size."
        )
    if not 0 <= call.root < parties:
        return f"named root {call.root}, but ranks run from 0 to {parties - 1}."
    if call.method != wire.ALLREDUCE:
        return None
    if (dtype := wire.DTYPES.get(call.data_type)) is None:
        return f"named the unknown data type {call.data_type}."
    if not 0 <= call.operation < len(Operation):
        return f"named the unknown operation {call.operation}."
    if call.operation >= Operation.BITWISE_AND and dtype.kind == "f":
        return (
            f"asked for {Operation(call.operation).name} of {DataType(call.data_type).name}, "
            "but that operation is for integers."
        )
    if len(call.data) % dtype.itemsize:
        return (
            f"sent {counted(len(call.data), 'byte')}, which is not a whole number of "
            f"{DataType(call.data_type).name} elements."
        )
    return None


def disagreement(one: PartyRequest, other: PartyRequest) -> Fault | None:
    """Return how two valid requests to the same round conflict, or None if they match."""
    if one.rank > other.rank:
        one, other = other, one
    sides: list[object]
    if one.description and other.description and one.description != other.description:
        topic, sides = "call", [one.description, other.description]
    elif one.method != other.method:
        topic, sides = "method", [one.method, other.method]
    elif one.data_type != other.data_type:
        topic, sides = "data type", [DataType(call.data_type).name for call in (one, other)]
    elif one.operation != other.operation:
        topic, sides = "operation", [Operation(call.operation).name for call in (one, other)]
    elif one.root != other.root:
        topic, sides = "root", [f"root {call.root}" for call in (one, other)]
    elif one.method in (wire.ALLREDUCE, wire.ALLGATHER) and len(one.data) != len(other.data):
        topic, sides = "length", [counted(len(call.data), "byte") for call in (one, other)]
    else:
        return None
    return Fault(
        StatusCode.FAILED_PRECONDITION,
        f"the parties disagree on the {topic}: rank {one.rank} sent {sides[0]}, and rank "
        f"{other.rank} sent {sides[1]}. All must make the same calls, with the same settings.",
    )


def format_ranks(ranks: Iterable[int]) -> str:
    """Return the ranks as a phrase. A long list is cut short, to fit in gRPC's headers."""
    names = [f"rank {rank}" for rank in sorted(ranks)]
    if len(names) > 11:
        names[10:] = [f"{len(names) - 10} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
