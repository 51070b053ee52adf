"""The part of admission that settles which nodes a job may use, and what it holds on each."""

from msgspec.structs import replace

from shoal.errors import JobRejected
from shoal.records.jobs import JobSpec
from shoal.resources import Resources
from shoal.scheduler.node_choice import NodeChoice
from shoal.scheduler.policy import Queue
from shoal.scheduler.state.scheduler_state import SchedulerState


def label_of(state: SchedulerState, spec: JobSpec, queue: Queue) -> str:
    """Return the label that a job asks for, or that of the nodes that it names, or its queue's."""
    if spec.node_label is not None:
        return spec.node_label
    if not spec.required_nodes:
        return queue.default_label
    named = (state.whole_nodes.get(name) for name in spec.required_nodes)
    labels = {node.label for node in named if node}
    return labels.pop() if len(labels) == 1 else queue.default_label


def choose_nodes(
    state: SchedulerState, spec: JobSpec, queue: Queue, label: str
) -> tuple[NodeChoice | None, Resources]:
    """Return a job's demands on its nodes, if any, and the least that one of its workers holds."""
    if not (spec.whole_nodes or spec.required_nodes or spec.excluded_nodes):
        return None, spec.resources
    choice = _named_nodes(state, spec)
    if not spec.whole_nodes:
        return choice, spec.resources
    if spec.nodes not in (None, spec.max_workers):
        raise JobRejected(
            f"a job on whole nodes has one worker on each, not {spec.max_workers} on {spec.nodes}."
        )
    choice = replace(choice, whole=True)
    labels = {label, *(lender.label for lender in state.lenders(label))}
    sizes = {
        name: choice.size_on(spec.resources, node)
        for name, node in state.whole_nodes.items()
        if node.label in labels and choice.count_in(spec.resources, node, node.resources)
    }
    allowed = {name: size for name, size in sizes.items() if _is_within_maximum(queue, size)}
    if sizes and not allowed:
        raise JobRejected(
            f"a whole node is more than queue {queue.path!r} allows one worker. Ask for a part of "
            "one, or raise the queue's maximum allocation."
        )
    least = Resources(*map(min, zip(*allowed.values(), strict=True))) if allowed else spec.resources
    return replace(choice, excluded=choice.excluded | (sizes.keys() - allowed.keys())), least


def _named_nodes(state: SchedulerState, spec: JobSpec) -> NodeChoice:
    """Return the choice by name. A job that names enough nodes, or more, runs only on those."""
    named, excluded = frozenset(spec.required_nodes), frozenset(spec.excluded_nodes)
    if unknown := named - state.whole_nodes.keys():
        raise JobRejected(f"there is no node {min(unknown)[:80]!r}. `shoal nodes` lists them.")
    if both := named & excluded:
        raise JobRejected(f"node {min(both)!r} is both required and excluded. Name it only once.")
    if not named or spec.nodes is None or len(named) >= spec.nodes:
        return NodeChoice(only=named, excluded=excluded)
    if spec.max_workers % spec.nodes:
        raise JobRejected(
            f"{spec.max_workers} workers do not divide evenly among {spec.nodes} nodes, so name "
            "all of the job's nodes or none."
        )
    return NodeChoice(required=named, others=spec.nodes - len(named), excluded=excluded)


def _is_within_maximum(queue: Queue, size: Resources) -> bool:
    limits = queue.max_allocation or Resources()
    return all(amount <= limit for amount, limit in zip(size, limits, strict=True) if limit)
