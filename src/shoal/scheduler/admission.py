"""Admission control: a job that could never run is refused, with the numbers that show why."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from functools import lru_cache, partial

from shoal.errors import Forbidden, JobRejected
from shoal.records.arrays import index_of, parse_array
from shoal.records.jobs import JobSpec, Mode, OnTimeLimit
from shoal.resources import KINDS, Resources
from shoal.scheduler.model import Request
from shoal.scheduler.node_admission import choose_nodes, label_of
from shoal.scheduler.policy import Queue
from shoal.scheduler.queue_mapping import choose_queue, may_submit
from shoal.scheduler.state.queue_shares import ResolvedShare, dominant_fraction, resolve_shares
from shoal.scheduler.state.queue_state import user_cap, workers_below
from shoal.scheduler.state.scheduler_state import SchedulerState
from shoal.util.units import counted, format_duration

_CACHE_SIZE = 20_000  # entries in each cache
_SHORTEST_RENEWED_LIMIT = 1.0  # a job with less would do nothing but start


class PartitionCapacity:
    """The total resources of the nodes with one label, usable or not, and each queue's share."""

    def __init__(self, state: SchedulerState, label: str) -> None:
        nodes = [node for node in state.whole_nodes.values() if node.label == label]
        self.nodes = nodes
        self.node_sizes = Counter(node.resources for node in nodes)
        self.total = Resources.total_of(node.resources for node in nodes)
        self.shares: dict[str, ResolvedShare] = resolve_shares(state.policy, label, self.total)


class Admission:
    """The checks that a new job must pass.

    Results are cached for the present nodes and policy, so make a new instance when either changes.
    """

    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._capacities: dict[str, PartitionCapacity] = {}
        self._fitting: set[Hashable] = set()  # kinds of job that are known to have no obstacle
        self._choose_queue = lru_cache(_CACHE_SIZE)(partial(choose_queue, state.policy))

    def admit(
        self, job: str, order: int, user: str, spec: JobSpec, groups: Sequence[str], is_admin: bool
    ) -> Request:
        """Resolve a job's queue, label and limits, or raise JobRejected or Forbidden."""
        queue = self._choose_queue(spec.queue, user, tuple(groups))
        self._check_queue(queue, user, groups, job, _new_jobs(job, spec))
        _check_worker(queue, spec.resources)
        self._check_grace(queue, spec.grace)
        if spec.priority:
            check_priority(queue, spec.priority, user, groups, is_admin)
        time_limit = _time_limit(queue, spec.time_limit)
        if (
            spec.on_time_limit is OnTimeLimit.REQUEUE
            and (time_limit or 0) < _SHORTEST_RENEWED_LIMIT
        ):
            raise JobRejected(
                "--on-time-limit requeue needs a --time-limit of at least "
                f"{format_duration(_SHORTEST_RENEWED_LIMIT)}, as in --time-limit 4h."
            )
        label = label_of(self._state, spec, queue)
        choice, resources = choose_nodes(self._state, spec, queue, label)
        return Request(
            job=job,
            order=order,
            user=user,
            queue=queue.path,
            label=label,
            mode=spec.mode,
            min_workers=spec.min_workers,
            max_workers=spec.max_workers,
            resources=resources,
            priority=spec.priority or _default_priority(queue),
            time_limit=time_limit,
            on_time_limit=spec.on_time_limit,
            grace=spec.grace,
            nodes=spec.nodes,
            node_choice=choice,
        )

    def obstacle(self, request: Request) -> str | None:
        """Return why the job could not run even if all nodes were up and empty, or None."""
        user = request.user if self._state.queues[request.queue].limits_users else ""
        kind = (
            request.queue,
            request.label,
            user,
            request.resources,
            _needed(request),
            request.nodes,
            request.node_choice,
        )
        if kind in self._fitting:
            return None
        obstacle = self._obstacle_on(request, request.label)
        if not obstacle and len(self._fitting) < _CACHE_SIZE:
            self._fitting.add(kind)
        lenders = () if request.label else self._state.policy.non_exclusive_labels
        if obstacle and any(not self._obstacle_on(request, label) for label in lenders):
            return None
        return obstacle

    def _check_queue(
        self, queue: Queue, user: str, groups: Sequence[str], job: str, new: int
    ) -> None:
        """Raise unless the user may submit to the queue, and it has `job` or accepts `new` more."""
        state = self._state
        if not may_submit(queue, user, groups):
            raise Forbidden(
                f"user {user!r} may not submit to queue {queue.path!r}. "
                "Choose another with --queue, or ask to be added to its users."
            )
        present = state.queues[state.jobs[job].request.queue].chain if job in state.jobs else ()
        for above in (each.queue for each in state.queues[queue.path].chain if each not in present):
            if above.stopped or state.policy.root.stopped:
                raise JobRejected(
                    f"queue {above.path!r} is stopped and takes no new jobs. "
                    "Choose another with --queue."
                )
            if above.max_jobs is not None and state.admitted[above.path] + new > above.max_jobs:
                remedy = (
                    "Submit again when one has ended"
                    if new == 1
                    else f"The array's {new} elements each count, so split it"
                )
                raise JobRejected(
                    f"queue {above.path!r} takes at most {counted(above.max_jobs, 'job')}, and "
                    f"has {state.admitted[above.path]}. {remedy}."
                )

    def _check_grace(self, queue: Queue, asked: float | None) -> None:
        if asked is not None and asked > (longest := self._state.max_grace(queue)):
            raise JobRejected(
                f"--grace is {format_duration(asked)}, but queue {queue.path!r} allows at most "
                f"{format_duration(longest)}. Ask for less, or have an admin raise the queue's "
                "max_grace."
            )

    def _obstacle_on(self, request: Request, label: str) -> str | None:
        """Return why the job could never run on the nodes with this label, or None."""
        if (capacity := self._capacities.get(label)) is None:
            capacity = PartitionCapacity(self._state, label)
            if capacity.node_sizes:
                self._capacities[label] = capacity
        size, total, share = request.resources, capacity.total, capacity.shares[request.queue]
        count = _needed(request)
        is_lent = label != request.label
        if label and not capacity.node_sizes:
            known = sorted({node.spec.label for node in self._state.nodes.values()} - {""})
            others = f"The labels are: {', '.join(known)}" if known else "No node has a label"
            return f"no node has the label {label!r}. {others}; see `shoal nodes label`."
        if not (share.has_access or is_lent):
            return (
                f"queue {request.queue!r} may not use the nodes labelled {label!r}. "
                "Choose another queue, or give this one the label in the config."
            )
        needs = f"the job needs {counted(count, 'worker')} of {size} at once"
        room = [(size.count_in(kind), nodes) for kind, nodes in capacity.node_sizes.items()]
        available = sum(fits * nodes for fits, nodes in room)
        if available and (choice := request.node_choice):
            room = choice.room(size, ((node, node.resources) for node in capacity.nodes))
            spread = request.spread
            if (fits := spread.placeable(room) if spread else sum(n for n, _ in room)) < count:
                return (
                    f"{needs}, {choice}, but there is room for {fits} like that. "
                    "Ask for fewer or smaller workers, or allow it more nodes."
                )
        if available and (spread := request.spread) and spread.placeable(room) < count:
            return (
                f"{needs} ({spread}), but {self._describe_nodes(label)} "
                f"{spread.describe_room(room)}. Change --nodes, or ask for fewer or smaller "
                f"workers{self._other_nodes()}."
            )
        if available < count:
            return f"{needs}, but {self._describe_capacity(capacity, label, available)}"
        # A queue without access may borrow the nodes, but only within its ancestors' maximums.
        for path in (above.queue.path for above in self._state.queues[request.queue].chain):
            maximum = total.part(capacity.shares[path].maximum)
            if size.count_in(maximum) < count and not (is_lent and not maximum.millicpus):
                return (
                    f"{needs}, but queue {path!r} may hold at most {maximum}. "
                    "Ask for fewer or smaller workers, or raise the queue's maximum."
                )
        queue = self._state.queues[request.queue].queue
        cap = user_cap(queue, request.user, dominant_fraction(share.guaranteed, total))
        if workers_below(cap, size.dominant_share(total)) < count and not is_lent:
            return (
                f"{needs}, but one user of queue {request.queue!r} may hold only about "
                f"{total.part([cap for _ in KINDS])}. Ask for fewer workers, or raise the queue's "
                "user limit factor."
            )
        return None

    def _describe_capacity(self, capacity: PartitionCapacity, label: str, available: int) -> str:
        text = f"{self._describe_nodes(label)} room for {available}"
        if capacity.node_sizes and not available:
            text += f": the largest node has {max(capacity.node_sizes, key=lambda k: (k.gpus, k))}"
        return f"{text}. Ask for fewer or smaller workers{self._other_nodes()}."

    def _describe_nodes(self, label: str) -> str:
        if not self._has_labels():
            return "the cluster has"
        return f"the nodes labelled {label!r} have" if label else "the unlabelled nodes have"

    def _other_nodes(self) -> str:
        return ", or for other nodes with --node-label" if self._has_labels() else ""

    def _has_labels(self) -> bool:
        return any(node.spec.label for node in self._state.nodes.values())


def check_priority(
    queue: Queue, asked: int, user: str, groups: Collection[str], is_admin: bool
) -> None:
    """Raise Forbidden above the queue's `max_priority`, but for its admins and the cluster's."""
    most = queue.max_priority
    if most is not None and asked > most and not (is_admin or queue.admins.allows(user, groups)):
        raise Forbidden(
            f"--priority is {asked}, but queue {queue.path!r} allows at most {most}. "
            "Ask for less, or have an admin raise the job's priority."
        )


def _default_priority(queue: Queue) -> int:
    default, most = queue.default_job_priority, queue.max_priority
    return default if most is None else min(default, most)


def _new_jobs(job: str, spec: JobSpec) -> int:
    is_array = spec.array is not None and index_of(job) is None
    return len(parse_array(spec.array or "").indices) if is_array else 1


def _needed(request: Request) -> int:
    """Return how many workers must fit at once for the job to start."""
    return 1 if request.mode is Mode.INDEPENDENT else request.min_workers


def _check_worker(queue: Queue, size: Resources) -> None:
    """Raise JobRejected if one worker exceeds the queue's maximum allocation."""
    if queue.max_allocation is not None:
        limit = Resources(*(m or s for m, s in zip(queue.max_allocation, size, strict=True)))
        if not size.fits_in(limit):
            raise JobRejected(
                f"each worker asks for {size}, but queue {queue.path!r} allows one worker at most "
                f"{limit}. Ask for smaller workers, or raise the queue's maximum allocation."
            )


def _time_limit(queue: Queue, asked: float | None) -> float | None:
    """Return the limit asked for, or the queue's default. Raise if it exceeds the maximum."""
    longest = queue.max_time_limit
    if asked is not None and longest is not None and asked > longest:
        raise JobRejected(
            f"--time-limit is {format_duration(asked)}, but queue {queue.path!r} allows at most "
            f"{format_duration(longest)}. Ask for less, or choose another queue."
        )
    return asked or queue.default_time_limit or longest
