"""`scontrol`: its verbs, and those of them that only read. The rest are in `scontrol_changes.py`.

Every task of a job may run `scontrol show hostnames`, so that imports no client.
"""

import os
import time
from collections.abc import Iterable, Sequence

from shoal.compat.slurm import VERSION
from shoal.compat.slurm.listing.columns import print_lines
from shoal.compat.slurm.listing.options import read_options
from shoal.compat.slurm.messages import UsageError, quoted
from shoal.compat.slurm.syntax import hostlists

_USAGE = """
Usage: scontrol [-o] [-d] COMMAND
  show job [IDS] | step [IDS] | node [HOSTS] | partition [NAME] | config
  show hostnames [LIST]    one host on each line; by default those of SLURM_JOB_NODELIST
  show hostlist HOSTS      fold names into a list; hostlistsorted sorts them first
  hold IDS, release IDS    keep waiting jobs from starting, or let them
  requeue IDS              run batch jobs again; requeuehold also holds them
  update JobId=ID KEY=VALUE...
  update NodeName=HOSTS State=DRAIN|RESUME
  ping                     ask whether the controller answers
  -o, --oneliner           one line for each record
  -d, --details            show a job's share of each node
"""
_FLAGS = "a,all d,details|detail F,future h,help hide o,oneliner Q,quiet sibling"
_CHANGES = ("hold", "uhold", "release", "requeue", "requeuehold", "update")
# A prefix means the first of these that has it.
_VERBS = ("show", *_CHANGES, "ping", "version", "help")
_HOST_LISTS = ("hostnames", "hostlist", "hostlistsorted")
_ENTITIES = ("jobs", "jobid", "nodes", "nodename", "partitions", "partitionname", "steps")


def main(argv: list[str]) -> int:
    if (options := read_options(argv, _FLAGS, _USAGE)) is None:
        return 0
    if not options.words:
        raise UsageError("give a command, as in `scontrol show job 12`. --help lists them.")
    verb, words = _keyword(options.words[0], _VERBS, "keyword"), options.words[1:]
    if verb in _CHANGES:
        from shoal.compat.slurm.commands import scontrol_changes

        return scontrol_changes.run(verb, words)
    if verb == "ping":
        return _ping()
    if verb != "show":
        print(VERSION if verb == "version" else _USAGE.strip())
        return 0
    if not words:
        raise UsageError("too few arguments for keyword: show. --help lists what it shows.")
    word, _, value = words[0].partition("=")
    entity = _keyword(word, (*_ENTITIES, *_HOST_LISTS, "config", "reservations"), "entity")
    named = ",".join(filter(None, [value, *words[1:]]))
    if entity in _HOST_LISTS:
        print_lines(_hosts(entity, named))
        return 0
    from shoal.compat.slurm.listing import show

    if entity == "config":
        print(f"Configuration data as of {time.strftime('%Y-%m-%dT%H:%M:%S')}")
    show.show(entity, named, options)
    return 0


def _keyword(word: str, known: Sequence[str], kind: str) -> str:
    for name in known:
        if word and name.startswith(word.lower()):
            return name
    raise UsageError(f"invalid {kind}: {quoted(word)}. shoal's scontrol has: {' '.join(known)}.")


def _hosts(entity: str, text: str) -> Iterable[str]:
    if entity == "hostnames":
        text = text or os.environ.get("SLURM_JOB_NODELIST") or os.environ.get("SLURM_NODELIST", "")
    elif text.startswith("/"):
        with open(text, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(hostlists.MAX_HOSTS * 256)
    if not (hosts := hostlists.expand(text)):
        raise UsageError("host list is empty. Give one, or run this inside a job.")
    if entity == "hostnames":
        return hosts
    return [hostlists.fold(hostlists.in_order(hosts) if entity == "hostlistsorted" else hosts)]


def _ping() -> int:
    from shoal.client.connection import ApiConnection
    from shoal.errors import Unavailable
    from shoal.protocol.api import NodeStatus

    try:
        ApiConnection().call("GET", "/nodes", list[NodeStatus])
    except Unavailable:
        print("Slurmctld(primary) at shoal is DOWN")
        raise
    print("Slurmctld(primary) at shoal is UP")
    return 0
