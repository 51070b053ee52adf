"""The body of a request that submits a job: how it is read, and what its fields mean."""

from typing import Any

import msgspec
from fastapi import Request
from msgspec import Struct

from shoal.controller.web.dependencies import decode_body
from shoal.errors import InvalidArgument
from shoal.records.jobs import JobSpec
from shoal.resources import Resources
from shoal.util.units import parse_size


class NamedResources(Struct, frozen=True, forbid_unknown_fields=True):
    """What each of a job's workers asks for. A job's status gives it back as `per_worker`."""

    cpus: float = 1
    memory: int | str = 0
    gpus: int = 0


async def read_spec(request: Request) -> JobSpec:
    """Decode the request's body as a job, whose `resources` are either named or a list."""
    fields = await decode_body(request, dict[str, Any])
    if isinstance(fields.get("resources"), dict):
        fields["resources"] = _resources_from(fields["resources"])
    try:
        return msgspec.convert(fields, JobSpec, str_keys=True)
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"the request's body cannot be used: {error}") from None


def _resources_from(fields: dict[str, Any]) -> Resources:
    try:
        named = msgspec.convert(fields, NamedResources)
    except msgspec.ValidationError as error:
        raise InvalidArgument(
            f"`resources` cannot be used: {error}. "
            'Write it like {"cpus": 2, "memory": "4GiB", "gpus": 1}.'
        ) from None
    memory = parse_size(named.memory) if isinstance(named.memory, str) else named.memory
    return Resources.of(named.cpus, memory, named.gpus)


EXAMPLE = {
    "command": ["sh", "-c", "echo hello from $SHOAL_JOB_ID"],
    "name": "hello",
    "resources": {"cpus": 0.5, "memory": "256MiB"},
}

# The text of the OpenAPI document for each field of these records.
DESCRIPTIONS = {
    "NamedResources": {
        "cpus": "A number of CPUs, from 0.001 up.",
        "memory": "Bytes, or a size such as `4GiB`. With 0, none is set aside.",
        "gpus": "A number of whole GPUs.",
    },
    "JobSpec": {
        "command": "The program and its arguments. No shell reads them.",
        "directory": "The absolute path, on each node, at which the command starts.",
        "environment": "The command's variables, such as `PATH`. shoal adds its own.",
        "mode": (
            "A gang's workers start and restart together, and independent ones each alone. "
            "An elastic job runs with any number in its range."
        ),
        "min_workers": "The fewest workers. It equals `max_workers` unless `mode` is `elastic`.",
        "max_workers": "The most workers. For 4 workers, set both this and `min_workers` to 4.",
        "resources": "What each worker asks for. By default it is 1 CPU.",
        "queue": "A queue without children. With null, the cluster's rules pick one.",
        "node_label": "The label of the nodes to run on. With null, it is the queue's default.",
        "priority": "A higher one goes first within its queue.",
        "name": "A name for lists of jobs.",
        "time_limit": "The seconds for which it may run. With null, the queue's default applies.",
        "max_restarts": "How often it is restarted after a worker fails.",
        "bundle": "The id of an archive posted to `/bundles`, to run in instead of `directory`.",
        "explicit_variables": "The names in `environment` that win over a node's own variables.",
        "umask": "The workers' umask, as a decimal number. With null, it is the node's.",
        "no_local_rank": "Leaves `LOCAL_RANK` unset in a gang.",
        "grace": "The seconds from a notice to SIGKILL. With null, the cluster decides.",
        "notice_signal": "The number of a signal that each worker gets with a notice.",
        "on_time_limit": "Whether it fails at its time limit, or is queued again.",
        "resume": "The id of a job that failed at its time limit, whose checkpoints it takes.",
        "nodes": "The number of nodes to spread a gang over. With null, its workers are packed.",
        "array": "The indices of an array, and how many may run at once, as in `0-99%10`.",
        "after": "The ids of jobs or arrays that must first succeed.",
        "after_any": "The ids of jobs or arrays that must first end, in any way.",
        "after_failure": "The ids of jobs or arrays that must first fail.",
        "output": "A file that also gets each worker's output, as in `logs/{job}-{worker}.txt`.",
        "hold": "Keeps it queued until it is released.",
        "interactive": "Makes it a shell's job, which is cancelled once no client holds it.",
        "batch": "Only worker 0 runs the command. The others hold their nodes for its steps.",
        "script": "An executable file in base64. The command finds it at `$SHOAL_JOB_SCRIPT`.",
        "annotations": "Your own notes. All users may read those whose keys start with `public.`.",
        "may_requeue": "If false, it fails when it is preempted or loses a node.",
        "limit_signal": "A signal that it gets ahead of its time limit.",
        "after_start": "The jobs that must first start: each an id, or `ID+SECONDS` for a delay.",
        "after_element": "The ids of arrays whose element with the same index must first succeed.",
        "after_namesakes": "It waits until your earlier jobs of the same name have ended.",
        "needs_one_dependency": "Any one of its dependencies is enough.",
        "waits_if_unmet": "It stays queued, and is not cancelled, if a dependency cannot be met.",
        "begin": "Its earliest start, in Unix seconds.",
        "whole_nodes": "It shares no node with another job.",
        "required_nodes": "The names of nodes that it must run on.",
        "excluded_nodes": "The names of nodes that it must not run on.",
    },
}
