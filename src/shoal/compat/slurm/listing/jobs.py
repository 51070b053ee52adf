"""The rows of jobs that `squeue`, `sacct` and `scontrol` share, and their selection."""

import gc
import getpass
import math
import os
import pwd
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache, cached_property

from shoal.client.connection import ApiConnection
from shoal.client.search import search_jobs
from shoal.compat.slurm.batch import hosts
from shoal.compat.slurm.batch.details import Details
from shoal.compat.slurm.listing import states, text
from shoal.compat.slurm.listing.options import listed
from shoal.compat.slurm.messages import UsageError, quoted
from shoal.compat.slurm.syntax import hostlists, ids
from shoal.compat.slurm.syntax.getopt import Parsed
from shoal.protocol.api import Amount, NodeStatus
from shoal.protocol.search import JobSummary, Search
from shoal.records.arrays import format_array, parse_array
from shoal.records.batch import PUBLIC, Cause
from shoal.records.dependencies import Dependency

_KINDS = {
    "after": "afterok",
    "after_any": "afterany",
    "after_failure": "afternotok",
    "after_start": "after",
    "after_element": "aftercorr",
}
# Elements that wait for these reasons differ only in their place in line.
_IN_LINE = frozenset(["Resources", "Priority", "JobArrayTaskLimit"])
# Rows hold no garbage, and looking for it would take a third of the time.
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000
_PUBLIC_KEY = next(key for key in Details().to_annotations() if key.startswith(PUBLIC))


class Listing:
    """A controller's jobs as rows. It asks for the nodes only if a row needs them."""

    def __init__(self) -> None:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        self.connection = ApiConnection()
        self._hosts: dict[str, str] = {}

    def rows(self, wanted: Search) -> list["JobRow"]:
        """Return the jobs that match, by id. Elements that do not exist yet share one row."""
        rows = [JobRow(self, job) for job in search_jobs(self.connection, wanted)]
        return sorted(rows, key=lambda row: row.order)

    @cached_property
    def nodes(self) -> dict[str, NodeStatus]:
        return {node.name: node for node in self.connection.call("GET", "/nodes", list[NodeStatus])}

    def host(self, node: str) -> str:
        if node not in self._hosts:
            self._hosts[node] = hosts.host_of(self.nodes[node]) if node in self.nodes else node
        return self._hosts[node]

    def node_list(self, nodes: Iterable[str]) -> str:
        return hostlists.fold(map(self.host, dict.fromkeys(nodes)))

    def nodes_named(self, host_list: str) -> set[str]:
        found = set()
        for host in hostlists.expand(host_list):
            if (node := hosts.node_of(host, self.nodes.values())) is None:
                raise UsageError(f"Invalid node name {quoted(host)}. `sinfo -N` lists the nodes.")
            found.add(node)
        return found


class JobRow:
    """A job, an element, or several elements that are alike and have not started."""

    def __init__(self, listing: Listing, job: JobSummary) -> None:
        self.listing, self.status = listing, job
        self.array = job.id.partition("_")[0]
        self.indices: tuple[int, ...] = () if job.index is None else (job.index,)
        if job.indices:
            self.indices = parse_array(job.indices).indices
        self.is_folded = self.has_array_number = False
        self.estimated_start: float | None = None
        self.derived_exit_code = "0:0"  # the highest of its steps, if they have been read
        self.partition = _partition(job.annotations.get(_PUBLIC_KEY, "")) or job.queue
        # Those of its present or last run, with the script's first.
        self.nodes = list(dict.fromkeys(each.node for each in job.workers)) if job.workers else []
        self.state = states.state_of(job)
        self.reason = states.reason_of(job)

    @property
    def order(self) -> tuple[int, int]:
        return int(self.array), self.indices[0] if self.indices else 0

    @property
    def id(self) -> str:
        if not self.indices:
            return self.array
        return f"{self.array}_[{self.task}]" if self.is_folded else f"{self.array}_{self.task}"

    @property
    def task(self) -> str:
        """Its index in its array, or its indices and their limit."""
        return format_array(self.indices, self.status.array_limit if self.is_folded else None)

    @property
    def number(self) -> int:
        return ids.numeric_id(self.array if self.is_folded or self.has_array_number else self.id)

    @cached_property
    def details(self) -> Details:
        return Details.of(self.status.annotations)

    @property
    def has_script(self) -> bool:
        return self.status.has_script

    @property
    def command(self) -> str:
        if self.status.is_batch or self.details.command:
            return self.details.command or text.NULL
        return " ".join(self.status.command or [text.NULL])

    @property
    def node_list(self) -> str:
        return self.listing.node_list(self.nodes)

    @property
    def node_count(self) -> int:
        return len(self.nodes) or self.status.nodes or 1

    @property
    def workers(self) -> int:
        return max(self.status.min_workers, len(self.status.workers) if self.nodes else 0)

    @property
    def tasks(self) -> int:
        return sum(self.details.tasks) or self.workers

    @property
    def amount(self) -> Amount:
        """What it holds, held or asks for, over all of its nodes."""
        each, count = self.status.per_worker, self.workers
        return Amount(math.ceil(each.cpus * count), each.memory * count, each.gpus * count)

    @property
    def cpus(self) -> int:
        return int(self.amount.cpus)

    @property
    def per_node(self) -> Amount:
        total, count = self.amount, self.node_count
        return Amount(math.ceil(total.cpus / count), total.memory // count, total.gpus // count)

    @property
    def elapsed(self) -> int:
        job = self.status
        if job.started_at is None:
            return 0
        return max(0, int(job.finished_at or job.as_of or 0) - int(job.started_at))

    @property
    def eligible_at(self) -> float | None:
        if self.reason in ("JobHeldUser", "Dependency", "DependencyNeverSatisfied"):
            return None
        return self.status.begins_at or self.status.submitted_at

    @property
    def waited(self) -> int:
        job = self.status
        return max(0, int((job.started_at or job.finished_at or job.as_of or 0) - job.submitted_at))

    @property
    def ends_at(self) -> float | None:
        """When it ended, or else when it reaches its time limit."""
        job = self.status
        if job.finished_at is not None or job.started_at is None or job.time_limit is None:
            return job.finished_at
        return job.started_at + job.time_limit

    @property
    def exit_code(self) -> str:
        """How its command ended, as `code:signal`."""
        job = self.status
        if not job.state.is_final:
            return "0:0"
        if job.cause is Cause.MEMORY:
            return "0:125"
        code, signal = job.exit_code, job.exit_signal
        if not (code or signal) and self.state in ("FAILED", "NODE_FAIL"):
            code = 1
        return f"{code or 0}:{signal or 0}"

    @property
    def dependency(self) -> str:
        job = self.status
        words = [f"{_dependency(each)}(unfulfilled)" for each in job.waits_for]
        words += [f"{_dependency(each)}(failed)" for each in job.unmet]
        return ("?" if self.status.needs_one_dependency else ",").join(
            dict.fromkeys(words)
        ) or text.NULL

    def path(self, stream: int) -> str:
        """Return the file of its script's stdin, stdout or stderr; for other users nothing."""
        from shoal.compat.slurm.batch import file_names

        job = self.status
        if job.directory is None or not self.has_script:
            return ""
        pattern = file_names.script_patterns(self.details, job.id)[stream]
        host = self.listing.host(self.nodes[0]) if self.nodes else ""
        job_id = self.array if self.is_folded else self.id
        name = file_names.expand(pattern, job=job_id, name=job.name, user=job.user, host=host)
        return os.path.join(job.directory, name)


@cache
def _partition(public: str) -> str:
    """Return a job's partition. Most jobs have the same public annotations as many others."""
    return Details.of({_PUBLIC_KEY: public}).partition


def _dependency(each: Dependency) -> str:
    kind = _KINDS.get(each.condition)
    delay = f"+{each.delay // 60}" if each.delay else ""
    return f"{kind}:{each.job}{delay}" if kind else "singleton"


def unfolded(rows: Iterable[JobRow]) -> list[JobRow]:
    """Return the rows with one for each element."""
    found = []
    for row in rows:
        if not row.indices[1:]:
            found.append(row)
            continue
        shared = vars(row) | {"details": row.details}
        for index in row.indices:
            found.append(one := JobRow.__new__(JobRow))
            one.__dict__ = shared | {"indices": (index,)}
    return sorted(found, key=lambda row: row.order)


def folded(rows: Iterable[JobRow], named: Collection[str] = ()) -> list[JobRow]:
    """Return the rows with one for the like elements of an array that have never started.

    An element that the user `named` is left by itself.
    """
    found: list[JobRow] = []
    firsts: dict[object, JobRow] = {}
    for row in rows:
        job = row.status
        is_named = job.id in named and not row.indices[1:] and row.array not in named
        if not row.indices or job.started_at is not None or job.requeues or is_named:
            found.append(row)
            continue
        reason = "" if row.reason in _IN_LINE else row.reason
        key = row.array, row.state, reason, job.name, job.queue, job.priority, job.time_limit
        if (first := firsts.setdefault(key, row)) is row:
            row.is_folded = True
            found.append(row)
        else:
            first.indices += row.indices
    for row in firsts.values():
        row.indices = tuple(sorted(row.indices))
    return found


def search_for(
    options: Parsed, jobs: Iterable[ids.Reference], ended_after: float | None, *, mine: bool
) -> Search:
    """Return the search for these jobs, and for the options `user` and `name`."""
    login = None
    with suppress(KeyError, OSError):
        login = getpass.getuser()
    return Search(
        jobs=list(dict.fromkeys(each.job for each in jobs)),
        users=list(map(_user_name, listed(options, "user"))),
        mine=mine,
        login=login,
        names=listed(options, "name"),
        ended_after=None if ended_after is None else max(0.0, ended_after),
    )


def _user_name(word: str) -> str:
    with suppress(KeyError, ValueError, OverflowError):
        return pwd.getpwuid(int(word)).pw_name
    return word


def select(listing: Listing, rows: list[JobRow], options: Parsed) -> list[JobRow]:
    """Return the rows that meet the options which the controller does not apply."""
    values: dict[str, Callable[[JobRow], Iterable[str]]] = {
        "partition": lambda row: (row.partition, row.status.queue, row.status.node_label),
        "account": lambda row: [row.details.account],
        "qos": lambda row: [row.details.qos or "normal"],
        "wckeys": lambda row: [row.details.wckey],
        "nodelist": lambda row: row.nodes,
        "reservation": lambda _: (),
        "licenses": lambda _: (),
    }
    for name, value in values.items():
        if wanted := set(listed(options, name)):
            if name == "nodelist":
                wanted = listing.nodes_named(",".join(options.every(name)))
            rows = [row for row in rows if not wanted.isdisjoint(value(row))]
    return rows
