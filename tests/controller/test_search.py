"""The search for jobs, through the HTTP API of a real controller."""

import os
import time

import pytest
from support.cluster import cluster_up

from shoal.client.connection import ApiConnection
from shoal.client.search import search_jobs
from shoal.protocol.api import PAGE_SIZE, JobStatus
from shoal.protocol.search import JobSummary, Matches, Search
from shoal.records.jobs import JobSpec


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_up(tmp_path_factory.mktemp("cluster"), "[nodes.n1]\ncpus = 2\n") as cluster:
        yield cluster


@pytest.fixture
def connection(cluster):
    yield (connection := ApiConnection(cluster.address, cluster.token))
    connection.close()


def test_a_summary_agrees_with_the_status(cluster, connection):
    client = cluster.client
    client.wait(failed := client.submit(["false"], time_limit=60, priority=3))
    held = client.submit(["true"], hold=True, name=os.fsdecode(b"caf\xe9"))
    waiting = client.submit(["true"], after=held)
    found = search_jobs(connection, Search(jobs=[failed, held, waiting, "999", "x"], ended_after=0))
    assert {job.id: (job.waits, job.exit_code) for job in found} == {
        failed: ("", 1),
        held: ("held", None),
        waiting: ("dependency", None),
    }
    shared = set(JobSummary.__struct_fields__) & set(JobStatus.__struct_fields__)
    for job in found:
        status = client.status(job.id)
        for field in shared - {"as_of", "workers", "exit_code"}:
            assert getattr(job, field) == getattr(status, field), field
    assert search_jobs(connection, Search(jobs=[failed], ended_after=time.time() + 60)) == []


def test_pages_hold_every_ended_job_and_element_once(cluster, connection):
    client = cluster.client
    first = client.submit(["true"], hold=True, name="paged")
    array = client.submit(["true"], hold=True, name="paged", array=f"0-{PAGE_SIZE + 9}")
    last = client.submit(["true"], hold=True, name="paged")
    elements = [f"{array}_{index}" for index in range(PAGE_SIZE + 5)]
    client.cancel(elements[:PAGE_SIZE])
    client.cancel(elements[PAGE_SIZE:])
    client.cancel(first, array, last)
    wanted = Search(names=["paged"], ended_after=0)
    assert connection.call("POST", "/jobs/search", Matches, body=wanted).next_page is not None
    found = {job.id: job.indices for job in search_jobs(connection, wanted)}
    unmade = {f"{array}_{PAGE_SIZE + 5}": f"{PAGE_SIZE + 5}-{PAGE_SIZE + 9}"}
    assert found == dict.fromkeys([first, *elements, last]) | unmade


def test_a_login_that_is_no_user_means_the_caller(cluster):
    own = cluster.client.submit(["true"], hold=True)
    admin = cluster.client.status(own).user
    alice = ApiConnection(cluster.address, cluster.client.add_token("alice"))
    hers = alice.call("POST", "/jobs", str, body=JobSpec(command=("true",), hold=True))

    def found(user):
        wanted = Search(jobs=[own, hers], users=[user], login=user)
        return [(job.id, job.command) for job in search_jobs(alice, wanted)]

    assert found("asmith") == [(hers, ("true",))]
    assert found(admin) == [(own, None)]
    alice.close()


def test_another_user_finds_nothing_private_and_cannot_search_by_it(cluster, connection, tmp_path):
    (directory := tmp_path / "hush").mkdir()
    spec = JobSpec(
        command=("./hush", "hush"),
        directory=str(directory),
        environment={"HUSH": "hush"},
        script=b"hush",
        annotations={"note": "hush", "public.note": "open"},
    )
    job = connection.call("POST", "/jobs", str, body=spec)
    name = cluster.wait(job).name
    other = ApiConnection(cluster.address, cluster.client.add_token("bo"))
    (seen,) = search_jobs(other, Search(jobs=[job], ended_after=0))
    assert seen.annotations == {"public.note": "open"}
    assert "hush" not in repr(seen) + repr(other.call("GET", f"/jobs/{job}", JobStatus))
    by_name = Search(names=[name], ended_after=0)
    assert [len(search_jobs(each, by_name)) for each in (connection, other)] == [1, 0]
    other.close()
