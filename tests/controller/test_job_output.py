"""What a job writes, on a real cluster: `--output`, `shoal fetch`, and the marks of attempts."""

import asyncio
import os
import signal
import stat

import pytest
from msgspec.structs import replace
from support.cli import shoal_run, wait_until
from support.cluster import cluster_up

from shoal.controller.embedded import embed
from shoal.errors import Forbidden, InvalidArgument, NotFound, Unavailable
from shoal.protocol.file_part import FilePart
from shoal.records.job_files import FileRequest
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.submit.submission import describe_job

CONFIG = "[nodes.a]\ncpus = 4\n[nodes.b]\ncpus = 4"
WRITES = r"""
mkdir -p out/deep out/empty
head -c 2500000 /dev/urandom | tee "$0/expected" > out/deep/model.bin
: > out/nothing; echo 1 > "out/$(printf 'odd\377 name')"; echo 2 > out/run; chmod 4755 out/run
ln -s deep/model.bin out/best; ln -s deep out/latest; ln -s . out/loop; ln -s gone out/broken
ln -s "$0/private" out/outside; ln -s "$0" out/away; ln -s ../../0-0.log out/log; mkfifo out/pipe
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_up(tmp_path_factory.mktemp("cluster"), CONFIG) as cluster:
        (cluster.directory / "code").mkdir()
        (cluster.directory / "code/train.py").write_text("shipped")
        (cluster.directory / "private").write_text("not the job's")
        yield cluster


def ship(cluster, script, **options):
    command = ["sh", "-c", script, cluster.directory]
    return cluster.client.submit(command, ship=cluster.directory / "code", **options)


@pytest.fixture(scope="module")
def shipped(cluster):
    job = ship(cluster, WRITES)
    assert cluster.wait(job).state == "succeeded"
    return job


def test_each_worker_writes_the_file_that_the_pattern_names(cluster):
    flags = ["-n", 2, "--name", "../a/b", "--output", "logs/{name}/{job}-{index}.{worker:02}"]
    job = cluster.ok("submit", *flags, "sh", "-c", "echo $RANK; sleep 0.1; printf e >&2").strip()
    assert cluster.wait(job).state == "succeeded"
    folder = cluster.directory / "logs/.._a_b"
    files = {path.name: path.read_text() for path in folder.iterdir()}
    assert files == {f"{job}-0.00": "0\ne", f"{job}-0.01": "1\ne"}
    assert cluster.client.logs(job, 1) == "1\ne"


def test_workers_and_attempts_that_share_a_file_lose_no_line(cluster, tmp_path):
    (path := tmp_path / "all").write_text("earlier\n")
    script = """
    for n in $(seq 500); do printf "$SHOAL_WORKER "; printf "$SHOAL_RESTARTS "; echo $n; done
    [ $SHOAL_RESTARTS = 1 ]
    """
    job = cluster.submit(script, workers=3, mode="independent", max_restarts=1, output=path)
    assert cluster.wait(job).state == "succeeded"
    lines = [f"{w} {attempt} {n}" for w in range(3) for attempt in (0, 1) for n in range(1, 501)]
    assert sorted(path.read_text().splitlines()) == sorted(["earlier", *lines])


def test_a_file_that_cannot_be_opened_fails_the_job_and_a_full_disk_does_not(cluster, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    causes = {
        cluster.directory / "private/log": "Not a directory",
        tmp_path: "Is a directory",
        tmp_path / "pipe": "No such device",
    }
    for path, cause in causes.items():
        ended = cluster.wait(cluster.submit("true", output=path))
        assert ended.state == "failed"
        assert f"--output file '{path}' cannot be opened: {cause}" in ended.reason
    job = cluster.submit("echo a; echo b", output="/dev/full")
    assert cluster.wait(job).state == "succeeded"
    assert cluster.client.logs(job).count("lacks some output: No space left") == 1
    assert "{jobid}" in cluster.refused("submit", "--output", "{jobid}.txt", "true")


def test_output_without_a_cluster_has_the_default_name_and_the_umask(tmp_path):
    (tmp_path / "job.sh").write_text("echo hello")
    before = os.umask(0o027)
    try:
        run = shoal_run("--output", "new/{name}.out", "sh", "job.sh", "x", cwd=tmp_path)
    finally:
        os.umask(before)
    path = tmp_path / "new/job.sh.out"
    assert (run.code, run.stdout, path.read_text()) == (0, "hello\n", "hello\n")
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o640, 0o750]


def test_logs_marks_the_attempts_on_stderr_alone(cluster):
    script = '[ $SHOAL_RESTARTS = 1 ] || printf "try$SHOAL_RESTARTS "; [ $SHOAL_RESTARTS = 2 ]'
    job = cluster.submit(script, max_restarts=2)
    followed = []
    followed += cluster.client.stream_logs(job, follow=True, on_attempt=followed.append)
    shown = [each if isinstance(each, bytes) else each.attempt for each in followed]
    assert shown[shown.index(b"try0 ") :] == [b"try0 ", 1, 2, b"try2 "]
    done = cluster.shoal("logs", job)
    assert done.stdout == cluster.client.logs(job) == "try0 try2 "
    marks = [line.partition(", began on ")[0] for line in done.stderr.splitlines()]
    assert marks == [f"shoal: worker 0, attempt {attempt}" for attempt in range(3)]
    cluster.wait(array := cluster.submit(script, max_restarts=2, array="7"))
    assert f"worker 0 of {array}_7, attempt 2," in cluster.shoal("logs", array).stderr
    cluster.wait(once := cluster.submit("echo once"))
    assert cluster.shoal("logs", once).stderr == ""


def test_a_folder_comes_back_without_what_leads_out_of_it(cluster, shipped):
    done = cluster.shoal("fetch", shipped, "out")
    assert (done.returncode, done.stdout) == (0, "")
    copy, expected = cluster.directory / "out", (cluster.directory / "expected").read_bytes()
    names = {"deep", "empty", "nothing", os.fsdecode(b"odd\xff name"), "run", "best"}
    assert set(os.listdir(copy)) == names
    assert (copy / "deep/model.bin").read_bytes() == (copy / "best").read_bytes() == expected
    assert (copy / "run").stat().st_mode & (stat.S_ISUID | stat.S_IXUSR) == stat.S_IXUSR
    left_out = {line.split("'")[1].removeprefix("out/") for line in done.stderr.splitlines()}
    assert left_out == {"latest", "loop", "broken", "outside", "away", "log", "pipe"}


def test_the_destination_is_as_for_cp(cluster, shipped, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("edited since")
    fetch = cluster.client.fetch
    assert str(fetch(shipped, "out/run")) == "run"
    assert str(fetch(shipped, "out/run", "new/")) == "new/run"
    assert str(fetch(shipped, "./out/latest/", "new")) == "new/latest"
    assert os.listdir("new/latest") == ["model.bin"]
    assert fetch(shipped, "out/run", "renamed").read_text() == "2\n"
    assert (fetch(shipped, ".") / "train.py").read_text() == "shipped"
    assert (tmp_path / "train.py").read_text() == "edited since"


def test_links_in_the_destination_are_not_written_through(cluster, shipped, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (tmp_path / "out").mkdir()
    (tmp_path / "out/best").symlink_to(elsewhere / "file")
    (tmp_path / "out/deep").symlink_to(elsewhere)
    with pytest.raises(InvalidArgument, match="deep is a link"):
        cluster.client.fetch(shipped, "out", tmp_path)
    assert os.listdir(elsewhere) == []
    assert (tmp_path / "out/best").is_file()


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("../0-0.log", "not inside"),
        ("out/../../0-0.log", "not inside"),
        ("{directory}/private", "not inside"),
        ("out/outside", "leads out"),
        ("out/away/private", "leads out"),
        ("out/away/absent", "leads out"),
        ("out/log", "leads out"),
        ("out/pipe", "neither a file nor a folder"),
        ("absent", "has no 'absent'"),
        ("out/run/below", "has no"),
        ("x" * 300, "too long"),
        ("", "1 to 4096"),
    ],
    ids=lambda text: text[:20],
)
def test_a_path_outside_the_folder_is_refused(cluster, shipped, tmp_path, path, cause):
    path = path.format(directory=cluster.directory)
    with pytest.raises((InvalidArgument, NotFound), match=cause):
        cluster.client.fetch(shipped, path, tmp_path)
    assert os.listdir(tmp_path) == []


def test_the_controller_checks_the_path_and_the_caller_itself(cluster, shipped, tmp_path):
    call = cluster.client._connection.call
    with pytest.raises(InvalidArgument, match="not inside"):
        call("POST", f"/jobs/{shipped}/fetch", FilePart, body=FileRequest(path="../0-0.log"))
    with pytest.raises(Forbidden, match="fetch its files"):
        cluster.client_of("eve").fetch(shipped, "out", tmp_path)
    with pytest.raises(InvalidArgument, match="not submitted with --ship"):
        cluster.client.fetch(cluster.submit("true"), "private", tmp_path)


def test_each_element_of_an_array_has_its_own_file_and_folder(cluster, tmp_path):
    array = ship(cluster, "echo $SHOAL_ARRAY_INDEX", array="3,5", output="{job}.{index}")
    assert cluster.wait(array).state == "succeeded"
    assert cluster.client.fetch(f"{array}_5", f"{array}_5.5", tmp_path).read_text() == "5\n"
    with pytest.raises(InvalidArgument, match="Name one element"):
        cluster.client.fetch(array, ".", tmp_path)


def test_a_running_job_on_two_nodes_has_a_folder_on_each(up, tmp_path, caplog):
    cluster = up(CONFIG)
    (tmp_path / "code").mkdir()
    script = "echo $SHOAL_NODE | tee where > only-$RANK; echo written; sleep 600"
    job = ship(cluster, script, workers=2, cpus=3, output="log-{worker}")
    wait_until(lambda: cluster.client.logs(job).count("written") == 2)
    first, second = (worker.node for worker in cluster.client.status(job).workers)

    def read(path, **options):
        return cluster.client.fetch(job, path, tmp_path, **options).read_text().strip()

    assert (read("where"), read("where", node=second), read("only-1")) == (first, second, second)
    assert f"also ran on {second}" in caplog.text
    wait_until(lambda: read("log-1") == "written")
    with pytest.raises(NotFound, match="and not on 'c'"):
        read("where", node="c")
    cluster.client.cancel(job)
    cluster.wait(job)

    cluster.restart()
    assert read("where", node=second) == second
    (agent,) = [node.pid for node in cluster.client.nodes() if node.name == second]
    os.kill(agent, signal.SIGKILL)
    with pytest.raises(Unavailable, match=f"node {second} is lost, and its files"):
        read("only-1")


def test_an_agent_of_an_earlier_release_is_not_asked_for_files_or_batch_jobs(tmp_path):
    with embed([NodeSpec(name="n", resources=Resources.of(1))]) as jobs:

        def ended(**options):
            job = jobs.submit(describe_job(["true"], **options))
            return wait_until(lambda: (status := jobs.status(job)).state.is_final and status)

        ended()
        jobs._controller.node_tracker.nodes["n"].handles_files = False
        assert "is of an earlier release" in ended(output=tmp_path / "out").reason
        assert ended().state == "succeeded"
        jobs._controller.node_tracker.nodes["n"].takes_tasks = False
        batch = jobs.submit(replace(describe_job(["true"], mode="gang"), is_batch=True))
        wait_until(lambda: jobs.status(batch).state.is_final)
        assert "for a batch job or a script, " in jobs.status(batch).reason
        with pytest.raises(Unavailable, match="is of an earlier release"):
            asyncio.run(jobs._controller.agents.read_file("n", "1", FileRequest()))
