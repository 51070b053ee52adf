"""Tests of a controller whose limit on open files is low."""

import resource
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from support.cli import TIMEOUT, wait_until

import shoal
from shoal.node.files import NodeFiles
from shoal.protocol.handshake import Contact


def hold(stack, port, count):
    """Open idle connections to one of the controller's ports, until `stack` is closed."""
    for _ in range(count):
        stack.enter_context(socket.create_connection(("127.0.0.1", port), TIMEOUT))


def test_it_raises_its_own_soft_limit_and_not_that_of_jobs(up):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        cluster = up("[nodes.n]\ncpus = 1")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    with ExitStack() as stack:
        hold(stack, urlsplit(cluster.address).port, 300)
        job = cluster.wait(cluster.submit("ulimit -Sn")).id
    assert cluster.client.logs(job) == "256\n"
    assert "open files" not in cluster.log


def test_at_the_hard_limit_it_says_so_once_and_goes_on(up):
    cluster = up("[nodes.n]\ncpus = 1")
    assert cluster.client.nodes()  # its connection stays open
    resource.prlimit(cluster.process.pid, resource.RLIMIT_NOFILE, (128, 128))
    with ExitStack() as stack:
        hold(stack, urlsplit(cluster.address).port, 200)
        wait_until(lambda: "turns clients away" in cluster.log)
        with pytest.raises(shoal.ShoalError, match="did not answer"):
            shoal.Client(cluster.address, cluster.token).nodes()
        hold(stack, Contact.read(NodeFiles(cluster.home / "nodes" / "n").contact).port, 100)
        wait_until(lambda: "turns agents and workers away" in cluster.log)
        assert cluster.wait(cluster.submit("true")).state == "succeeded"
    assert cluster.log.count("ulimit -Hn") == 2
    assert cluster.ok("nodes")
