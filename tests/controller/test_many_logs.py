"""Tests that reading a job's logs takes work in proportion to its number of workers."""

from unittest.mock import patch

from support.cli import wait_until

from shoal.client.logs import read_logs
from shoal.controller.embedded import embed, node_for
from shoal.controller.storage.store import Store
from shoal.records.jobs import JobSpec, Mode

WORKERS = 70


def test_an_ended_job_is_loaded_once_and_its_logs_are_read_in_batches():
    command = ("/bin/sh", "-c", "echo $SHOAL_WORKER")
    spec = JobSpec(command=command, mode=Mode.INDEPENDENT, min_workers=WORKERS, max_workers=WORKERS)
    with embed([node_for(spec)]) as jobs:
        job = jobs.submit(spec)
        wait_until(lambda: jobs.status(job).state.is_final)
        with (
            patch.object(Store, "job", autospec=True, side_effect=Store.job) as loads,
            patch.object(jobs, "watch", side_effect=jobs.watch) as requests,
        ):
            whole = b"".join(read_logs(jobs, job, None, None, False))
            assert requests.call_count < 10
            assert b"".join(read_logs(jobs, job, None, 1, False)) == whole
        assert loads.call_count <= 1
    assert [int(line.split()[-1]) for line in whole.splitlines()] == list(range(WORKERS))
