"""The local engine, checked against the tests that every engine must pass."""

import itertools
import os
import signal

import pytest
from support.cluster import cluster_up
from support.engine_contract import QUEUES, EngineContract, up_nodes


class Machines:
    """Adds and removes local nodes by rewriting and reloading the cluster's config."""

    def __init__(self):
        self.names, self._numbers = ["n0", "n1"], itertools.count(2)
        self.cluster = None

    @property
    def config(self):
        plain = "".join(f"[nodes.{name}]\ncpus = 2\n" for name in self.names)
        return f'{QUEUES}\n{plain}[nodes.gpu]\ncpus = 2\ngpus = 2\nlabel = "x"'

    def add(self):
        self.names.append(f"n{next(self._numbers)}")
        self._reload()

    def remove(self, name):
        os.kill(up_nodes(self.cluster)[name].pid, signal.SIGKILL)
        self.names.remove(name)
        self._reload()

    def _reload(self):
        self.cluster.configure(self.config)
        self.cluster.client.reload()


@pytest.fixture(scope="module")
def machines():
    return Machines()


@pytest.fixture(scope="module")
def cluster(machines, tmp_path_factory):
    with cluster_up(tmp_path_factory.mktemp("cluster"), machines.config) as machines.cluster:
        yield machines.cluster


class TestLocal(EngineContract):
    """The shared engine tests, run on nodes that are shares of this machine."""
