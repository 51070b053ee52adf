"""The record of a dependency: a condition on other jobs that must hold before a job starts."""

import re
from collections.abc import Iterable
from enum import StrEnum
from typing import Any

from msgspec import Struct, field

from shoal.errors import InvalidArgument
from shoal.records.jobs import JobSpec
from shoal.util.units import format_duration

MAX_DEPENDENCIES = 1000
_DELAY = re.compile("[0-9]{1,9}")


class Condition(StrEnum):
    """What a job waits for in another. Each value is the field of `JobSpec` that asks for it."""

    SUCCESS = "after"
    END = "after_any"
    FAILURE = "after_failure"  # any end but success
    START = "after_start"  # or an end without one; of an array, that of every element
    ELEMENT = "after_element"  # success of the element with the same index, or else of the whole
    NAMESAKES = "after_namesakes"  # the end of its owner's earlier or running jobs of its name


_ON_ONE_JOB = tuple(each for each in Condition if each is not Condition.NAMESAKES)


# Field names are spelt out so that renaming an attribute cannot change what is stored or sent.
class Dependency(Struct, frozen=True, omit_defaults=True):
    """A condition on `job`: the id of a job, an array or an element, or "" for namesakes."""

    condition: Condition = field(name="condition")
    job: str = field(name="job")
    delay: int = field(name="delay", default=0)  # seconds after a start
    # When the delay is over, by the controller's clock. It is set once the job has started.
    due: float | None = field(name="due", default=None)

    def __str__(self) -> str:
        if self.condition is Condition.NAMESAKES:
            return "its owner's other jobs of the same name to end"
        if self.delay:
            return f"{format_duration(self.delay)} to pass after job {self.job} starts"
        return f"job {self.job} to {_VERBS[self.condition]}"


_VERBS = {
    Condition.SUCCESS: "succeed",
    Condition.END: "end",
    Condition.FAILURE: "fail",
    Condition.START: "start",
    Condition.ELEMENT: "succeed",
}


def dependencies_of(spec: JobSpec) -> tuple[Dependency, ...]:
    """Return what a job asks to wait for, without repeats. Refuses more than the limit."""
    count = sum([len(getattr(spec, each)) for each in _ON_ONE_JOB])
    if not (count or spec.after_namesakes):
        return ()
    if count > MAX_DEPENDENCIES:
        raise InvalidArgument(
            f"a job may have at most {MAX_DEPENDENCIES} dependencies, not {count}. To wait for "
            "more jobs, submit them as an --array, which counts as one."
        )
    asked = [_read(each, text) for each in _ON_ONE_JOB for text in getattr(spec, each)]
    if spec.after_namesakes:
        asked.append(Dependency(Condition.NAMESAKES, ""))
    return tuple(dict.fromkeys(asked))


def as_fields(dependencies: Iterable[Dependency]) -> dict[str, Any]:
    """Return the fields of a `JobSpec` that asks for exactly these dependencies."""
    named: dict[Condition, list[str]] = {condition: [] for condition in Condition}
    for each in dependencies:
        named[each.condition].append(f"{each.job}+{each.delay}" if each.delay else each.job)
    return {
        Condition.NAMESAKES.value: bool(named.pop(Condition.NAMESAKES)),
        **{condition.value: tuple(jobs) for condition, jobs in named.items()},
    }


def _read(condition: Condition, text: str) -> Dependency:
    job, has_delay, delay = text.partition("+")
    if condition is not Condition.START or not has_delay:
        return Dependency(condition, text)
    if not _DELAY.fullmatch(delay):
        raise InvalidArgument(
            f"after_start takes a job and whole seconds, as in 12+300, and not {text[:40]!r}."
        )
    return Dependency(condition, job, int(delay))
