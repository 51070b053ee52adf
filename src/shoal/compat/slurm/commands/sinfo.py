"""`sinfo`: the partitions, and the states of their nodes."""

from shoal.client.connection import ApiConnection
from shoal.compat.slurm.batch.hosts import node_of
from shoal.compat.slurm.listing import columns, nodes
from shoal.compat.slurm.listing.columns import Column
from shoal.compat.slurm.listing.nodes import FIELDS, NodeGroup
from shoal.compat.slurm.listing.options import listed, read_options, refuse_words, repeat
from shoal.compat.slurm.messages import UsageError, quoted
from shoal.compat.slurm.submit.site import Site
from shoal.compat.slurm.syntax import hostlists
from shoal.compat.slurm.syntax.getopt import Parsed

_USAGE = """
Usage: sinfo [OPTIONS]
  -p, --partition=NAMES    only these partitions
  -n, --nodes=HOSTS        only these nodes
  -t, --states=STATES      only nodes that are idle, mix, alloc, drain or down
  -N, --Node               one line for each node of each partition
  -s, --summarize          one line for each partition
  -R, --list-reasons       the nodes that are down or drained
  -l, --long               show more fields
  -e, --exact              group only nodes of the same size
  -o, --format=FORMAT      fields by letter, as in "%P %G %D %t"
  -O, --Format=FIELDS      fields by name, as in NodeHost,Gres,GresUsed
  -S, --sort=LETTERS       as in -S P,-m
  -h, --noheader           leave out the header
  -i, --iterate=SECONDS    repeat the report
"""
_FLAGS = """
a,all d,dead e,exact o,format= O,Format= hide i,iterate= R,list-reasons l,long noconvert N,Node
n,nodes|node= h,noheader p,partition|partitions= T,reservation r,responding S,sort=
t,states|state= s,summarize
"""
_VARIABLES = {"SINFO_FORMAT": "format", "SINFO_PARTITION": "partition", "SINFO_SORT": "sort"}
# By the options that choose them, of which the first match counts.
_FORMATS = {
    ("summarize",): "%#P %.5a %.10l %.16F %N",
    ("Node", "long"): "%#N %.6D %#P %.11T %.4c %.8z %.6m %.8d %.6w %.8f %20E",
    ("Node",): "%#N %.6D %#P %6t",
    ("list-reasons",): "%20E %9u %19H %N",
    ("long",): "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N",
    (): "%#P %.5a %.10l %.6D %.6t %N",
}
# The states that each word of --states selects. shoal's nodes never have the last ones.
_SELECTS: dict[str, set[str]] = {
    "allocated": {"allocated", "mixed"},
    "mixed": {"mixed"},
    "idle": {"idle"},
    "down": {"down*"},
    "no_respond": {"down*"},
    "drain": {"drained", "draining"},
    "drained": {"drained"},
    "draining": {"draining"},
    "drng": {"draining"},
    "all": set(nodes.STATES),
} | {
    word: set() for word in ("completing", "fail", "future", "maint", "reserved", "resv", "unknown")
}


def main(argv: list[str]) -> int:
    if (options := read_options(argv, _FLAGS, _USAGE, _VARIABLES)) is None:
        return 0
    refuse_words(options.words)
    if options.has("reservation"):
        print("No reservations in the system")
        return 0
    default = next(form for flags, form in _FORMATS.items() if all(map(options.has, flags)))
    shown = columns.chosen_format(options, default, FIELDS, ["summarize", "Node", "long"])
    connection = ApiConnection()
    for _ in repeat(options):
        rows = _grouped(_selected(Site.fetch(connection), options), shown, options)
        order = options.last("sort") or ("N" if options.has("Node") else "P,-t")
        columns.sort_rows(rows, order, FIELDS)
        columns.print_table(rows, shown, options)
    return 0


def _selected(site: Site, options: Parsed) -> list[NodeGroup]:
    """Return a group for each selected node of each partition, and for a partition with none."""
    states = set(nodes.STATES)
    if words := listed(options, "states"):
        states = {state for word in words for state in _states_named(word)}
    elif options.has("list-reasons"):
        states = {"down*", "drained", "draining"}
    if options.has("dead"):
        states &= {"down*"}
    if options.has("responding"):
        states -= {"down*"}
    hosts = hostlists.expand(",".join(options.every("nodes")))
    named = {node_of(host, site.nodes) for host in hosts}
    partitions, found = listed(options, "partition"), []
    for partition in nodes.partitions_of(site):
        if partitions and partition.name not in partitions:
            continue
        groups = [
            NodeGroup(partition, [node])
            for node in partition.nodes
            if nodes.state_of(node) in states and (not hosts or node.name in named)
        ]
        is_by_node = options.has("Node") or options.has("list-reasons")
        found += groups if groups or is_by_node else [NodeGroup(partition, [])]
    return found


def _states_named(word: str) -> set[str]:
    word = word.lower()
    name = word if word in _SELECTS else next((n for n in _SELECTS if n.startswith(word)), None)
    if name is None:
        raise UsageError(f"invalid node state {quoted(word)}. Valid ones: {','.join(_SELECTS)}")
    return _SELECTS[name]


def _grouped(
    singles: list[NodeGroup], shown: list[Column[NodeGroup]], options: Parsed
) -> list[NodeGroup]:
    """Merge the groups that the chosen columns do not tell apart."""
    if options.has("Node"):
        return singles
    merged = set(nodes.SUMS + ("" if options.has("exact") else nodes.SIZES))
    fields = [column.field for column in shown if column.field.letter not in merged]
    has_partition = any(field.title == "PARTITION" for field in fields)
    groups: dict[object, NodeGroup] = {}
    for single in singles:
        if single.nodes or has_partition:
            key = tuple(field.value(single) for field in fields)
            group = groups.setdefault(key, NodeGroup(single.partition, []))
            group.nodes.extend([node for node in single.nodes if node not in group.nodes])
    return list(groups.values())
