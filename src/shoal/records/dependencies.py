"""The record of a dependency: a condition on another job that must hold before a job starts."""

from enum import StrEnum

from msgspec import Struct, field


class Condition(StrEnum):
    """What a job waits for in another. Each value is the field of `JobSpec` that asks for it."""

    SUCCESS = "after"
    END = "after_any"
    FAILURE = "after_failure"  # any end but success


# Field names are spelt out so that renaming an attribute cannot change what is stored or sent.
class Dependency(Struct, frozen=True):
    """A condition on `job`, which is the id of a job, of an array or of one of its elements."""

    condition: Condition = field(name="condition")
    job: str = field(name="job")

    def __str__(self) -> str:
        return f"job {self.job} to {_VERBS[self.condition]}"


_VERBS = {Condition.SUCCESS: "succeed", Condition.END: "end", Condition.FAILURE: "fail"}
