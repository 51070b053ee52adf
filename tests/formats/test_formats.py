"""What each version of a format stored still opens, whole. These files never change."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support.cli import clean_environment
from support.cluster import Cluster

import shoal
from shoal.simulate.traces import read_trace

HERE = Path(__file__).parent
RESUME = """
import numpy, shoal
first = {"w": numpy.zeros(3, "float32"), "more": [0, "text", None]}
kept = {"load": int, "map": lambda state, data: data, "update": lambda state, total: state}
print(shoal.iterate(first, partitions=2, iterations=5, checkpoint=".", **kept).state)
"""


@pytest.mark.parametrize("dump", sorted(HERE.glob("database-*.sql")), ids=lambda path: path.name)
def test_a_job_database_and_its_config(tmp_path, dump):
    with closing(Cluster(tmp_path, (HERE / "config-1.toml").read_text())) as cluster:
        with closing(sqlite3.connect(cluster.home / "shoal.db")) as db:
            db.executescript(dump.read_text())
        cluster.start()
        ana = shoal.Client(cluster.address, "anas-token")
        first, failed, was_running, was_waiting = map(cluster.wait, "1234")
        assert (first.name, first.user, first.queue) == ("first", "ana", "prod")
        assert (failed.failure.exit_code, failed.failure.output) == (3, "oops\n")
        assert {job.state for job in (first, was_running, was_waiting)} == {"succeeded"}
        assert (len(ana.events("1")), ana.logs("4")) == (4, "hello\n")
        assert [(node.label, node.draining) for node in ana.nodes()] == [("", False), ("old", True)]
        assert [(usage.user, usage.queue) for usage in ana.usage()] == [("ana", "prod")]
        assert ana.submit(["true"], queue="prod") == "5"


def test_a_save(tmp_path):
    shutil.copy(HERE / "save-1.safetensors", tmp_path / "call-0.safetensors")
    options = {"cwd": tmp_path, "env": clean_environment(tmp_path), "text": True}
    state = subprocess.check_output([sys.executable, "-c", RESUME], **options)
    assert state == "{'w': array([12., 12., 12.], dtype=float32), 'more': [4, 'text', None]}\n"


def test_an_export():
    jobs = read_trace(HERE / "export-1.csv").jobs
    assert [(job.user, job.queues, job.workers) for job in jobs] == [("ana", ("prod",), 1)] * 2
