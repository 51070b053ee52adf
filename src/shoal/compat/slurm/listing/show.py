"""`scontrol show`: finding the jobs, steps, nodes or partitions that it names."""

import time

from shoal.client.connection import ApiConnection
from shoal.compat.slurm.batch.hosts import node_of
from shoal.compat.slurm.listing import jobs, records, states
from shoal.compat.slurm.listing.columns import print_lines, printable
from shoal.compat.slurm.listing.jobs import JobRow, Listing
from shoal.compat.slurm.listing.nodes import partitions_of
from shoal.compat.slurm.listing.steps import Steps, is_named
from shoal.compat.slurm.messages import UsageError, quoted
from shoal.compat.slurm.submit.site import Site
from shoal.compat.slurm.syntax import hostlists, ids
from shoal.compat.slurm.syntax.getopt import Parsed
from shoal.protocol.search import Search


def show(entity: str, named: str, options: Parsed) -> None:
    """Print the records of one kind that are `named`, or all of them for ""."""
    found: list[list[str]] = []
    if entity == "config":
        print_lines(records.of_config())
        return
    if entity.startswith("job"):
        rows = _jobs(Listing(), ids.references(named))
        found = [records.of_job(row, is_detailed=options.has("details")) for row in rows]
    elif entity == "steps":
        found = _steps(ids.references(named))
    elif entity.startswith("node"):
        found = _nodes(named)
    elif entity.startswith("partition"):
        found = _partitions(named)
    if not found:
        print(f"No {'jobs' if entity == 'jobid' else entity} in the system")
    for record in found:
        lines = map(printable, record)
        print(" ".join(lines) if options.has("oneliner") else "\n   ".join(lines) + "\n")


def _jobs(listing: Listing, named: list[ids.Reference]) -> list[JobRow]:
    asked = list(dict.fromkeys(each.job for each in named))
    rows = listing.rows(Search(jobs=asked, ended_after=time.time() - states.MIN_JOB_AGE))
    if named and not rows:
        raise UsageError(
            f"Invalid job id specified: {asked[0]}. `sacct -j` shows jobs that ended earlier."
        )
    return jobs.folded(rows, asked)


def _steps(named: list[ids.Reference]) -> list[list[str]]:
    rows = _jobs(listing := Listing(), named)
    steps = Steps(listing, rows)
    return [
        records.of_step(step)
        for row in rows
        for step in steps.of(row)
        if step.finished_at is None and is_named(row, step.number, named)
    ]


def _nodes(named: str) -> list[list[str]]:
    site = Site.fetch(ApiConnection())
    by_name, partitions = {node.name: node for node in site.nodes}, partitions_of(site)
    found = []
    for host in hostlists.expand(named) or by_name:
        if (name := node_of(host, site.nodes)) is None:
            raise UsageError(f"Node {quoted(host)} not found. `sinfo -N` lists the nodes.")
        found.append(records.of_node(by_name[name], partitions))
    return found


def _partitions(named: str) -> list[list[str]]:
    partitions = partitions_of(Site.fetch(ApiConnection()))
    found = [records.of_partition(each) for each in partitions if named in ("", each.name)]
    if named and not found:
        raise UsageError(f"Partition {quoted(named)} not found. `sinfo -s` lists the partitions.")
    return found
