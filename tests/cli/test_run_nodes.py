"""`--nodes`: its defaults and errors, and what it does without a cluster."""

import pytest
from support.cli import shoal_run

from shoal.controller.embedded import nodes_for
from shoal.errors import InvalidArgument
from shoal.submit.submission import describe_job


def test_a_private_run_has_a_local_node_for_each(tmp_path):
    command = "echo ranks $RANK $LOCAL_WORLD_SIZE $GROUP_RANK $SHOAL_NODE"
    run = shoal_run("--nodes", 2, "--", "sh", "-c", command, cwd=tmp_path)
    assert run.code == 0, run
    found = sorted(line.partition("ranks ")[2].split() for line in run.stdout.splitlines())
    assert {words.pop() for words in found} == {"local-0", "local-1"}
    assert found == [["0", "1", "0"], ["1", "1", "1"]]
    assert "the 2 nodes are all on this machine" in run.stderr


def test_a_private_run_has_at_most_64_nodes():
    assert len(nodes_for(describe_job(["true"], nodes=64))) == 64
    with pytest.raises(InvalidArgument, match="at most 64"):
        nodes_for(describe_job(["true"], nodes=65))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nodes": 0}, "--nodes must be 1 or more"),
        ({"nodes": -1}, "--nodes must be 1 or more"),
        ({"nodes": 2, "workers": "1"}, "--nodes 2 needs a worker for each node, and -n is 1"),
        ({"nodes": 2, "workers": (2, 4)}, "this job is elastic"),
        ({"nodes": 2, "mode": "independent"}, "this job is independent"),
    ],
)
def test_nodes_that_make_no_sense_are_refused(options, message):
    with pytest.raises(InvalidArgument, match=message):
        describe_job(["true"], **options)
