"""The record of a dependency: a condition on another job that must hold before a job starts."""

from enum import StrEnum

from msgspec import Struct, field

from shoal.errors import InvalidArgument
from shoal.records.jobs import JobSpec

MAX_DEPENDENCIES = 1000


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


def dependencies_of(spec: JobSpec) -> tuple[Dependency, ...]:
    """Return what a job asks to wait for, without repeats. Refuses more than the limit."""
    if not (spec.after or spec.after_any or spec.after_failure):
        return ()
    if (count := sum(len(getattr(spec, each)) for each in Condition)) > MAX_DEPENDENCIES:
        raise InvalidArgument(
            f"a job may have at most {MAX_DEPENDENCIES} dependencies, not {count}. To wait for "
            "more jobs, submit them as an --array, which counts as one."
        )
    asked = (Dependency(each, job) for each in Condition for job in getattr(spec, each))
    return tuple(dict.fromkeys(asked))
