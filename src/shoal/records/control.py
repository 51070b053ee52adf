"""The records of what users change in a job after its submission."""

from typing import Any

from msgspec import Struct, field
from msgspec.structs import asdict

from shoal.records.dependencies import Dependency, as_fields
from shoal.records.jobs import JobSpec


# Field names are spelt out so that renaming an attribute cannot change what is stored or sent.
class Changes(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """New values for some of a job's options. None leaves one as it is."""

    priority: int | None = field(name="priority", default=None)
    time_limit: float | None = field(name="time_limit", default=None)
    # True gives it the longest limit that its queue allows, which may be none.
    lifts_time_limit: bool | None = field(name="lifts_time_limit", default=None)
    queue: str | None = field(name="queue", default=None)
    name: str | None = field(name="name", default=None)
    node_label: str | None = field(name="node_label", default=None)
    required_nodes: tuple[str, ...] | None = field(name="required_nodes", default=None)
    excluded_nodes: tuple[str, ...] | None = field(name="excluded_nodes", default=None)
    # These replace all that it had.
    dependencies: tuple[Dependency, ...] | None = field(name="dependencies", default=None)
    needs_one_dependency: bool | None = field(name="needs_one_dependency", default=None)
    begin: float | None = field(name="begin", default=None)
    array_limit: int | None = field(name="array_limit", default=None)  # 0 for none
    may_requeue: bool | None = field(name="may_requeue", default=None)
    # These are added to those that it has.
    annotations: dict[str, str] | None = field(name="annotations", default=None)

    def given(self) -> dict[str, Any]:
        return {option: value for option, value in asdict(self).items() if value is not None}

    def then(self, later: "Changes") -> "Changes":
        both = self.given() | later.given()
        if self.annotations and later.annotations:
            both["annotations"] = self.annotations | later.annotations
        if later.time_limit is not None:
            both["lifts_time_limit"] = later.lifts_time_limit
        return Changes(**both)

    def applied_to(self, spec: JobSpec) -> JobSpec:
        """Return the changed spec. An invalid value raises InvalidArgument."""
        fields = self.given()
        if fields.pop("lifts_time_limit", False):
            fields["time_limit"] = None
        if "dependencies" in fields:
            fields |= as_fields(fields.pop("dependencies"))
        if (limit := fields.pop("array_limit", None)) is not None and spec.array is not None:
            fields["array"] = spec.array.partition("%")[0] + (f"%{limit}" if limit else "")
        fields["annotations"] = spec.annotations | (self.annotations or {})
        return spec.changed(fields)
