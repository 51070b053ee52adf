"""The site's names: what a partition, an account, a feature or a host stands for in a cluster."""

import re
from typing import TYPE_CHECKING, NamedTuple, Self

from shoal.compat.slurm.messages import UsageError, quoted
from shoal.compat.slurm.syntax import hostlists
from shoal.protocol.api import NodeStatus
from shoal.protocol.site import LeafQueue, SiteInfo
from shoal.records.destinations import Destination

if TYPE_CHECKING:
    from shoal.client.connection import ApiConnection
    from shoal.compat.slurm.submit.request import Request


class Placement(NamedTuple):
    """Where a request goes, with notices about the names in it that the cluster lacks."""

    partition: str
    queue: str | None
    label: str | None
    required_nodes: tuple[str, ...]
    excluded_nodes: tuple[str, ...]
    notices: tuple[str, ...]


class Site:
    """A cluster as Slurm's commands see it.

    `partitions` has the config's, then one for each leaf queue, then one for each node label.
    """

    def __init__(self, info: SiteInfo) -> None:
        self.nodes = info.nodes
        self.default_queue = info.default_queue  # which is also the default partition's name
        self.queues = {queue.path: queue for queue in info.queues}
        self.labels = sorted({node.label for node in info.nodes} - {""})
        self.partitions = dict(info.destinations)
        for path in self.queues:
            self.partitions.setdefault(path, Destination(queue=path))
        for label in self.labels:
            self.partitions.setdefault(label, Destination(label=label))

    @classmethod
    def fetch(cls, connection: "ApiConnection") -> Self:
        return cls(connection.call("GET", "/site", SiteInfo))

    def queue_of(self, queue: str | None) -> LeafQueue | None:
        """Return the leaf queue with this path, or for None the caller's default."""
        return self.queues.get(queue or self.default_queue or "")

    def nodes_of(self, where: Destination) -> list[NodeStatus]:
        """Return the nodes on which a job with this queue and label runs."""
        queue = self.queue_of(where.queue)
        label = where.label if where.label is not None else queue.default_label if queue else ""
        return [node for node in self.nodes if node.label == label]

    def partition(self, name: str) -> Destination | None:
        """Return what a partition stands for. A queue may be named by the end of its path."""
        return (
            self.partitions.get(name) or ((path := self._leaf(name)) and Destination(path)) or None
        )

    def place(self, request: "Request") -> Placement:
        """Choose a queue, a label and nodes by the request's names. The partition comes first."""
        notices: list[str] = []
        partition, where = self._first_partition(request.text("partition"), notices)
        queue = where.queue
        for option in ("account", "qos"):
            if name := request.text(option):
                queue = queue or self._leaf(name)
                if self._leaf(name) is None:
                    notices.append(f"--{option} is ignored: no queue is named {quoted(name)}.")
                elif self._leaf(name) != queue:
                    notices.append(f"--{option} is ignored: the job goes to queue {queue!r}.")
        required = self._nodes(_required_hosts(request), "--nodelist", notices)
        excluded = self._nodes(request.text("exclude"), "--exclude", notices)
        if both := set(required) & set(excluded):
            raise UsageError(f"{min(both)} is in both --nodelist and --exclude. Keep one.")
        label = self._label(request, where.label, notices)
        if label is None and required:
            label = next(node.label for node in self.nodes if node.name == required[0])
        partition = partition or queue or self.default_queue or ""
        return Placement(partition, queue, label, required, excluded, tuple(notices))

    def _leaf(self, name: str) -> str | None:
        if name.removeprefix("root.") in self.queues:
            return name.removeprefix("root.")
        found = [path for path in self.queues if path.rpartition(".")[2] == name]
        return found[0] if len(found) == 1 else None

    def _first_partition(self, text: str, notices: list[str]) -> tuple[str, Destination]:
        known = [(name, where) for name in text.split(",") if (where := self.partition(name))]
        if known and "," in text:
            notices.append(f"of --partition={text}, only {known[0][0]} is used.")
        elif text and not known:
            notices.append(
                f"--partition is ignored: no queue or node label is named {quoted(text)}. "
                "An admin can map the name under [slurm] partitions in the config."
            )
        return known[0] if known else ("", Destination())

    def _label(self, request: "Request", label: str | None, notices: list[str]) -> str | None:
        """Return the partition's label, or else the first that a GPU type or a feature names."""
        by_lower = {each.lower(): each for each in self.labels}
        wanted = [("the GPU type", kind) for kind in request.gpu_types]
        wanted += [("--constraint", text)] if (text := request.text("constraint")) else []
        for what, text in wanted:
            names = re.findall(r"(?<![*!\w.-])[\w.-]+", text.lower())
            known = [by_lower[name] for name in names if name in by_lower]
            label = known[0] if label is None and known else label
            if not known:
                notices.append(f"{what} {quoted(text)} is ignored: no node has such a label.")
            elif label not in known:
                notices.append(f"{what} {quoted(text)} is ignored: the job's label is {label!r}.")
            elif names[1:]:
                notices.append(f"of {what} {quoted(text)}, only the label {label!r} is used.")
        return label

    def _nodes(self, text: str, option: str, notices: list[str]) -> tuple[str, ...]:
        if not text:
            return ()
        from shoal.compat.slurm.batch.hosts import node_of

        found = {host: node_of(host, self.nodes) for host in hostlists.expand(_listed_in(text))}
        if unknown := [host for host, node in found.items() if node is None]:
            notices.append(
                f"{quoted(hostlists.fold(unknown))} in {option} is ignored: there is no such node."
            )
        return tuple(dict.fromkeys(filter(None, found.values())))


def _required_hosts(request: "Request") -> str:
    if path := request.text("nodefile"):
        return path if "/" in path else f"./{path}"
    return request.text("nodelist")


def _listed_in(text: str) -> str:
    """Return a host list. One with a slash is the path of a file of hosts."""
    if "/" not in text:
        return text
    try:
        with open(text, encoding="utf-8-sig", errors="replace") as file:
            return ",".join(re.sub("#.*", "", file.read(1 << 20)).split())
    except OSError as error:
        raise UsageError(f"cannot read the hosts in {text}: {error.strerror}.") from None
