"""The API's reply with a part of a shipped job's file or folder."""

from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from shoal.protocol.codec import decode, encode
from shoal.records.job_files import FileInfo


class FilePart(Struct, frozen=True, omit_defaults=True):
    """A part of a file or folder on `node`. The job also has a folder on each of `other_nodes`."""

    info: FileInfo
    node: str
    other_nodes: list[str]
    data: bytes = b""

    def pack(self) -> bytes:
        """Encode it as a line of JSON and then the raw bytes, since base64 is slow."""
        return b"".join([encode(replace(self, data=b"")), b"\n", self.data])

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        line, _, data = packed.partition(b"\n")
        return replace(decode(line, cls), data=data)
