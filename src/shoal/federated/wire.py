"""XGBoost's federated protocol (2.1 and later): four unary gRPC methods.

The messages are described here in code, since generated modules tie themselves to one range of
protobuf's versions. A server that fails a round answers with one of these statuses:

    INVALID_ARGUMENT      a request makes no sense by itself
    FAILED_PRECONDITION   the parties disagree, or two claim one rank
    RESOURCE_EXHAUSTED    a request or the reply is past the size limit
    ABORTED               a party left or started again
    DEADLINE_EXCEEDED     a party did not come within the round's time
    PERMISSION_DENIED     the certificate is not for that rank
    UNAVAILABLE           the server is stopping
"""

from enum import IntEnum
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

PACKAGE = "xgboost.collective.federated"
SERVICE = f"{PACKAGE}.Federated"
METHODS = ALLREDUCE, BROADCAST, ALLGATHER, ALLGATHERV = (
    "Allreduce",
    "Broadcast",
    "Allgather",
    "AllgatherV",
)
PATHS = {method: f"/{SERVICE}/{method}" for method in METHODS}

# shoal's parties say in this header what they called. XGBoost's own clients send none.
CALL_HEADER = "shoal-call-bin"
LONGEST_CALL_HEADER = 1000
# They also keep one call to this method open, so that the server notices when they are gone. It
# and their other calls carry a random id of the party in this header.
ATTEND = "Attend"
PARTY_HEADER = "shoal-party-bin"

LARGEST_MESSAGE = 2**31 - 1  # gRPC's and protobuf's own limit
LARGE_MESSAGE_OPTIONS = (
    ("grpc.max_receive_message_length", LARGEST_MESSAGE),
    ("grpc.max_send_message_length", LARGEST_MESSAGE),
)


class DataType(IntEnum):
    """The protocol's codes for the element type of an allreduce."""

    HALF = 0
    FLOAT = 1
    DOUBLE = 2
    LONG_DOUBLE = 3
    INT8 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    UINT8 = 8
    UINT16 = 9
    UINT32 = 10
    UINT64 = 11


class Operation(IntEnum):
    """The protocol's codes for the reduction operator of an allreduce."""

    MAX = 0
    MIN = 1
    SUM = 2
    BITWISE_AND = 3
    BITWISE_OR = 4
    BITWISE_XOR = 5


DTYPES: dict[int, np.dtype[Any]] = {
    data_type: np.dtype(code) for data_type, code in zip(DataType, "efdgbhilBHIL", strict=True)
}

_Field = descriptor_pb2.FieldDescriptorProto
_COMMON = {
    "sequence_number": _Field.TYPE_UINT64,
    "rank": _Field.TYPE_INT32,
    "send_buffer": _Field.TYPE_BYTES,
}
# Fields are numbered from 1, in this order. On the wire an enum is an int32.
_MESSAGES = {
    "AllreduceRequest": _COMMON
    | {"data_type": _Field.TYPE_INT32, "reduce_operation": _Field.TYPE_INT32},
    "BroadcastRequest": _COMMON | {"root": _Field.TYPE_INT32},
    "AllgatherRequest": _COMMON,
    "AllgatherVRequest": _COMMON,
    "Reply": {"receive_buffer": _Field.TYPE_BYTES},
}


def _message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="wire.proto", package=PACKAGE, syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (field, kind) in enumerate(fields.items(), start=1):
            message.field.add(name=field, number=number, type=kind, label=_Field.LABEL_OPTIONAL)
    # A pool of our own, as the program may load XGBoost's schema too.
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return {name: classes[f"{PACKAGE}.{name}"] for name in _MESSAGES}


_CLASSES = _message_classes()
REQUESTS = {method: _CLASSES[f"{method}Request"] for method in METHODS}
Reply = _CLASSES["Reply"]  # the same for every method
