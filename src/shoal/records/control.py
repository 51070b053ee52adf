"""The records of what users change in a job after its submission."""

from typing import Any

from msgspec import Struct, field
from msgspec.structs import asdict

from shoal.records.jobs import JobSpec


# Field names are spelt out so that renaming an attribute cannot change what is stored or sent.
class Changes(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """New values for some of a job's options. None leaves one as it is."""

    priority: int | None = field(name="priority", default=None)
    time_limit: float | None = field(name="time_limit", default=None)
    queue: str | None = field(name="queue", default=None)
    name: str | None = field(name="name", default=None)

    def given(self) -> dict[str, Any]:
        return {option: value for option, value in asdict(self).items() if value is not None}

    def then(self, later: "Changes") -> "Changes":
        return Changes(**self.given() | later.given())

    def applied_to(self, spec: JobSpec) -> JobSpec:
        """Return the changed spec. An invalid value raises InvalidArgument."""
        return JobSpec(**asdict(spec) | self.given())
