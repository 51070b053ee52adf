"""Who may read what of a job. Every status, event and explanation is built through `Visibility`.

A job's command, directory, environment, output and exceptions may hold secrets, and its reasons
quote them. They are stored whole and cut when they are read, by lists of what anyone may see. So a
new kind of reason is hidden until it is added here.
"""

import os
import re
import shutil
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from msgspec.structs import replace

from shoal.controller.api.access import Caller
from shoal.errors import Forbidden
from shoal.lifecycle import Job
from shoal.records.batch import PUBLIC
from shoal.records.dependencies import Dependency, dependencies_of
from shoal.records.job_names import default_name, programs_of
from shoal.records.jobs import Event, Failure
from shoal.records.steps import Step
from shoal.scheduler import Scheduler

_HIDDEN_DETAILS = "(details are for the job's owner and admins)"
HIDDEN_NAME = "(unnamed)"

_NODE = r"[^\s,]+?"
_TIME = r"[\d.dhms]+"
_SIZE = r"[\d.]+ \w?i?B"
_FUNCTION = (
    r"(?:load|map|update|loss|on_step|the reducer|the optimizer)"
    r"(?: for partition \d+)?(?: in iteration \d+)?"
)
# Phrases that hold only shoal's words, numbers, and the names of nodes, queues, labels and users.
_PHRASES = (
    r"worker \d+",
    r"exited with code -?\d+(?: in the middle of its training)?",
    r"was killed by (?:SIG\w+ \(signal \d+\)|signal \d+)",
    rf"was killed for using {_SIZE} of memory, over its limit of {_SIZE} \(raise --memory\)",
    r"was killed, because the process that watched it (?:died|was frozen)",
    r"was killed because its node was running out of memory\. It was the largest worker there",
    rf"with {_SIZE} of {_SIZE} \(use less, or reserve it with --memory\)",
    r"could not be killed, and may still be running",
    r"was stopped before it began",
    r"It has failed \d+ times, and --max-restarts allows \d+ restarts?",
    r"(?:cancelled|held|released|requeued|updated) by [\w.@+-]+",
    r"priority -?\d+",
    rf"time limit {_TIME}",
    r"(?:cancelled because )?it waited for job [\d_]+ to (?:succeed|end|fail)",
    r"and (?:that (?:succeeded|failed|was cancelled)|one of its elements did not)",
    r"\d+ of its \d+ elements? failed(?:, first [\d_]+)?",
    r"cancelled in \d+ of its \d+ elements?",
    r"cancelled for being idle",
    rf"it (?:has )?used neither its CPUs nor its GPUs for {_TIME} \(its queue's idle_timeout\)",
    rf"It is cancelled in {_TIME} unless it uses them",
    r"its submission could not be stored",
    r"(?:cancelled, since )?its shell(?:'s client went away)?",
    r"was (?:lost when the controller stopped|ended with its worker)",
    rf"it reached its time limit of {_TIME}(?: \(raise --time-limit\))?",
    r"To go on from its last checkpoint, submit it again with --resume [\d_]+",
    r"To go on from its own save, run it again, or add --on-time-limit requeue",
    r"signal \d+ before its time limit",
    r"the job's command ended",
    r"it may not be requeued",
    r"called shoal\.requeue\(\)",
    r"signal \d+ from [\w.@+-]+",
    r"too few resources were free for the \d+ workers that it needs",
    r"(?:it )?was preempted",
    r"job [\d_]+ asks for the nodes labelled '[\w-]*'",
    r"queue '[^']*' takes back its share, for job [\d_]+",
    r"job [\d_]+ of its queue has a higher priority",
    r"it had more than its part of the queue, and job [\d_]+ needs some",
    rf"(?:it )?had to leave node {_NODE}, which is being drained",
    rf"(?:it )?found its resources on node {_NODE} taken by another program",
    rf"was lost with node {_NODE}(?=: )",
    r"its agent died or disconnected",
    rf"nothing was heard from it for {_TIME}",
    r"ended with its node's agent",
    rf"(?:and )?node {_NODE} is lost",
    r"so its processes there may still be running",
    r"had finished on its lost node",
    r"its node was lost \d+ times in a row soon after it started there",
    r"It may be filling the node's memory \(set --memory\) or killing its agent",
    r"was not found when its node came back",
    rf"gave no sign of life for round_timeout={_TIME}",
    rf"hung in {_FUNCTION}, past round_timeout={_TIME}",
    r"began another call of iterate or train, though the one before it had not ended",
    r"\(let a failed script exit, and leave retries to --max-restarts\)",
    r"lost its training script in the middle of a call, while its command went on",
)
# Phrases that the job's own text follows, so that nothing after them is shown.
_LAST_PHRASES = (
    r"could not start(?: on its node)?",
    rf"{_FUNCTION} raised",
    r"its workers cannot reach each other",
)
_SEPARATOR = r"[.,:;]? "
_PHRASE = rf"(?:{'|'.join(_PHRASES)})(?={_SEPARATOR}|\Z)"
_PUBLIC_START = re.compile(
    rf"(?:(?:\A|{_SEPARATOR}){_PHRASE})*(?:(?:\A|{_SEPARATOR})(?:{'|'.join(_LAST_PHRASES)})\b)?"
)

_PLAIN_PATH = re.compile(r"[\w./+-]+")
# Programs that the controller's machine may lack, and scripts that are named in plain words.
_ORDINARY_PROGRAM = re.compile(
    r"python[\d.]{0,5}|torchrun|accelerate|deepspeed|mpirun|uv|conda|jupyter"
    r"|[a-z][a-z_-]{0,30}\d{0,2}\.(?:py|sh)"
)


@dataclass(frozen=True)
class Visibility:
    """What one caller may read of one job: all of it if `is_full`, or else what shoal knows itself.

    It is full for the job's owner, its queue's admins and the cluster's.
    """

    job: Job
    is_full: bool

    @classmethod
    def of(cls, caller: Caller, job: Job, scheduler: Scheduler) -> Self:
        request = job.request
        return cls(
            job,
            caller.is_admin
            or caller.name == request.user
            or scheduler.may_administer(caller.name, caller.groups, request.queue),
        )

    def require_full(self, action: str) -> None:
        if not self.is_full:
            job, owner = self.job.id, self.job.request.user
            raise Forbidden(f"job {job} is {owner}'s, and only they or an admin may {action}.")

    def name(self) -> str:
        """Return the name that the job was given, or else that of its script or program."""
        spec = self.job.spec
        if spec.name:
            return spec.name
        return default_name(spec.command) if self.is_full else public_name(spec.command)

    def command(self) -> tuple[str, ...] | None:
        return self.job.spec.command if self.is_full else None

    def directory(self) -> str | None:
        return self.job.spec.directory if self.is_full else None

    def annotations(self) -> dict[str, str]:
        every = self.job.spec.annotations
        return every if self.is_full else {k: v for k, v in every.items() if k.startswith(PUBLIC)}

    def dependencies(self) -> tuple[Dependency, ...]:
        """Return what the job asked to wait for, met or not. These hold only jobs' ids."""
        return dependencies_of(self.job.spec)

    def failure(self) -> Failure | None:
        failure = self.job.failure
        if self.is_full or failure is None:
            return failure
        return Failure(worker=failure.worker, exit_code=failure.exit_code, signal=failure.signal)

    def reason(self, reason: str) -> str:
        return reason if self.is_full else public_reason(reason)

    def step(self, step: Step) -> Step:
        """Return a step, whose name is by default that of its program."""
        return step if self.is_full else replace(step, name=public_name((step.name or "-",)))

    def event(self, event: Event) -> Event:
        if self.is_full or not event.reason:
            return event
        return replace(event, reason=public_reason(event.reason))


def public_name(command: tuple[str, ...]) -> str:
    """Return the name of the innermost of a command's programs that can be nothing but a name."""
    first, *launched = programs_of(command)
    for program in reversed(launched):
        if program.is_plain_script or _is_ordinary_program(program.word):
            return program.name
    return first.name if _is_ordinary_program(first.word) else HIDDEN_NAME


def public_reason(reason: str) -> str:
    """Return a reason as far as it consists of shoal's own phrases, with a note if it was cut."""
    match = _PUBLIC_START.match(reason)
    known = match[0] if match else ""
    if known == reason:
        return reason
    return f"{known}{' an error' * known.endswith(' raised')} {_HIDDEN_DETAILS}".lstrip()


def _is_ordinary_program(first_word: str) -> bool:
    """Return whether a command's first word is a path that ends in a well-known kind of name.

    By mistake it can be anything else, such as a whole quoted command line, or `KEY=value`.
    """
    name = os.path.basename(first_word)
    return bool(
        _PLAIN_PATH.fullmatch(first_word)
        and (_ORDINARY_PROGRAM.fullmatch(name) or _is_installed(name[:255]))
    )


@lru_cache(maxsize=1024)
def _is_installed(program: str) -> bool:
    return shutil.which(program) is not None
