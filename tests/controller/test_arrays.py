"""Arrays and `shoal rerun` on a real cluster, and on a private one."""

import csv
import os
from itertools import accumulate

import httpx
import pytest
from support.cli import wait_until
from support.cluster import Cluster, cluster_up

from shoal.errors import Forbidden, JobRejected, NotFound
from shoal.node.files import NodeFiles
from shoal.simulate.traces import read_trace


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_up(tmp_path_factory.mktemp("cluster"), "[nodes.n]\ncpus = 4") as cluster:
        yield cluster


def states(cluster, array):
    return {element.index: element.state for element in cluster.client.status(array).elements}


def test_each_element_is_a_job_and_lists_fold_them(cluster, tmp_path):
    script = 'echo "$SHOAL_JOB_ID of $SHOAL_ARRAY_ID"; [ $SHOAL_ARRAY_INDEX != 8 ] || exit 3'
    job = cluster.submit(script, array="1,4-8:4%2", name="sweep")
    waited = cluster.shoal("wait", job)
    assert waited.returncode == 3
    assert f"1 of its 3 elements failed, first {job}_8" in waited.stderr
    status = cluster.json("status", job)
    assert status["state"] == "failed"
    assert status["elements"] == [
        {"id": f"{job}_{index}", "index": index, "state": state}
        for index, state in [(1, "succeeded"), (4, "succeeded"), (8, "failed")]
    ]
    assert cluster.client.logs(f"{job}_4") == f"{job}_4 of {job}\n"
    assert cluster.client.logs(job) == "".join(f"[{job}_{i}] {job}_{i} of {job}\n" for i in "148")
    assert cluster.events(f"{job}_8", "worker_failed")[0].exit_code == 3
    (line,) = [line for line in cluster.ok("jobs").splitlines() if "sweep" in line]
    assert line.endswith("sweep [2 succeeded, 1 failed]")
    assert f"{job}_8" in cluster.ok("elements", job)
    assert cluster.client_of("other").status(job).reason == status["reason"]
    (export := tmp_path / "export.csv").write_text(cluster.ok("export"))
    rows = [row["id"] for row in csv.DictReader(export.read_text().splitlines())]
    assert [each for each in rows if each.split("_")[0] == job] == [f"{job}_{i}" for i in "148"]
    assert len(read_trace(export).jobs) >= 3
    for unknown in f"{job}_2", f"{job}_04", f"{job}_", f"{job}_4_1", "999_1":
        with pytest.raises(NotFound):
            cluster.client.status(unknown)


def test_a_large_array_is_explained_signalled_shown_and_cancelled(cluster):
    client = cluster.client
    script = "trap 'echo got' USR1; echo ready; while :; do sleep 0.1; done"
    job = cluster.submit(script, array="0-9999%2")
    wait_until(lambda: all("ready" in client.logs(f"{job}_{i}") for i in (0, 1)))
    assert {client.why(each).reason for each in (job, f"{job}_2", f"{job}_9999")} == {"array_limit"}
    assert [each.id for each in client.jobs(history=0)] == [job]
    client.signal(job, "USR1")
    wait_until(lambda: all("got" in client.logs(f"{job}_{i}") for i in (0, 1)))
    with pytest.raises(Forbidden):
        cluster.client_of("stranger").cancel(f"{job}_5000")
    client.cancel(f"{job}_5000")
    assert cluster.wait(f"{job}_5000").state == "cancelled"
    with httpx.Client(base_url=cluster.address, trust_env=False) as http:
        http.post("/sign-in", data={"token": cluster.token})
        assert "9997 queued, 2 running, 1 cancelled" in http.get("/jobs").text
        assert f'/jobs/{job}_100"' in http.get(f"/jobs/{job}/elements?skip=100").text
        assert "ready" in http.get(f"/jobs/{job}_1").text
        assert "may run 2 elements at once" in http.get(f"/jobs/{job}_9999").text
    client.cancel(job)
    assert cluster.wait(f"{job}_9999").state == "cancelled"
    assert cluster.wait(job).array.counts["cancelled"] == 10_000
    assert set(states(cluster, job).values()) == {"cancelled"}


def test_rerun_takes_the_failed_elements_and_the_callers_environment(cluster):
    script = 'echo "$GIVEN"; [ $((SHOAL_ARRAY_INDEX % 2)) = 0 ] || [ "$MENDED" ]'
    job = cluster.submit(script, array="0-3%2", env={"GIVEN": "once", "KEY": "an erased value"})
    cluster.wait(job)
    done = cluster.shoal("rerun", job, "--failed", env={"MENDED": 1})
    assert f"the --env values of job {job} were erased" in done.stderr
    again = cluster.wait(done.stdout.strip())
    assert (again.state, again.array.indices) == ("succeeded", "1,3%2")
    assert cluster.client.logs(f"{again.id}_1") == "\n"
    one = cluster.wait(cluster.client.rerun(f"{job}_2", env={"GIVEN": "anew"}))
    assert cluster.client.logs(one.id) == f"[{one.id}_2] anew\n"
    with pytest.raises(JobRejected, match="no element"):
        cluster.client.rerun(again.id, failed=True)
    with pytest.raises(Forbidden):
        cluster.client_of("another").rerun(job)
    files = list(cluster.home.glob("shoal.db*"))
    wait_until(lambda: not any(b"an erased value" in file.read_bytes() for file in files))


def test_an_element_waits_for_what_its_array_does_and_so_does_its_rerun(cluster):
    first = cluster.submit("true", hold=True)
    job = cluster.submit("true", array="0-3", after=[first])
    again = cluster.client.rerun(f"{job}_1")
    for each in f"{job}_1", again:
        assert [awaited.job for awaited in cluster.client.status(each).waits_for] == [first]
    cluster.client.cancel(first)
    assert [cluster.wait(each).state for each in (job, again)] == ["cancelled"] * 2
    assert not cluster.client.status(f"{job}_1").waits_for


def test_elements_share_a_shipped_directory_that_rerun_may_need_again(cluster, tmp_path):
    (tmp_path / "data").write_text("shipped\n")
    client = cluster.client
    job = client.submit(["cat", "data"], array="0-1%1", ship=tmp_path)
    assert cluster.wait(job).state == "succeeded"
    assert cluster.wait(client.rerun(job)).state == "succeeded"
    for upload in (cluster.home / "uploads").iterdir():  # as happens after an hour
        upload.unlink()
    with pytest.raises(JobRejected, match="--ship"):
        client.rerun(job)
    again = cluster.wait(client.rerun(job, ship=tmp_path))
    assert client.logs(f"{again.id}_1") == "shipped\n"


def test_run_shows_the_elements_in_order_without_a_cluster(tmp_path):
    # Element 0 ends only after element 1, so the two run at once.
    script = """
        i=$SHOAL_ARRAY_INDEX
        [ $i != 0 ] || until [ -e done-1 ]; do sleep 0.05; done
        echo "element $i"; touch done-$i; [ $i != 2 ] || exit 7
    """
    done = Cluster(tmp_path).shoal("run", "--array", "0-3%2", "--", "sh", "-c", script)
    assert (done.returncode, done.stdout) == (7, "".join(f"element {i}\n" for i in range(4)))
    assert "job 1_2 failed" in done.stderr


def test_a_node_deletes_elements_folders_with_their_array(tmp_path):
    files = NodeFiles(tmp_path)
    for job in "1_0", "1_1", "2_5", "3_0", "10":
        files.job(job).mkdir(parents=True)
    files.delete_jobs(2, kept={2})
    assert sorted(os.listdir(tmp_path / "jobs")) == ["10", "2_5", "3_0"]
    assert files.last_job() == 10


def test_a_sweep_and_the_job_after_it_go_through_two_kills_of_the_controller(up):
    cluster = up("[nodes.a]\ncpus = 8\n[nodes.b]\ncpus = 8")
    (journal := cluster.directory / "journal").touch()
    # Some elements wait until the controller is dead, so that each kill comes in mid-sweep.
    script = """
        i=$SHOAL_ARRAY_INDEX
        echo "start $i" >> journal
        [ $i -lt 60 ] || until [ -e killed-60 ]; do sleep 0.05; done
        [ $i -lt 140 ] || until [ -e killed-140 ]; do sleep 0.05; done
        echo "end $i" >> journal
    """
    sweep = cluster.submit(script, array="0-199%8")
    last = cluster.submit("echo last job >> journal", after=[sweep])
    for gate, started in (60, 68), (140, 135):
        wait_until(lambda started=started: journal.read_text().count("start") >= started)
        cluster.kill()
        (cluster.directory / f"killed-{gate}").touch()
        cluster.start()
    assert cluster.wait(last).state == "succeeded"
    *lines, final = journal.read_text().splitlines()
    assert final == "last job"
    assert sorted(lines) == sorted(f"{what} {i}" for what in ("start", "end") for i in range(200))
    assert max(accumulate(1 if line.startswith("start") else -1 for line in lines)) == 8
    assert set(states(cluster, sweep).values()) == {"succeeded"}
