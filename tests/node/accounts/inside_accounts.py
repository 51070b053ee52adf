"""What run_as_user keeps apart, shown with two real accounts."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import counting
from support.accounts import LAB, PLACE
from support.cli import TIMEOUT, wait_until
from support.owners import shared_cluster

from shoal.errors import Forbidden, JobRejected, ShoalError


@pytest.fixture(scope="module")
def cluster():
    with shared_cluster() as cluster:
        yield cluster


@pytest.fixture
def ana(cluster):
    return cluster.ana


@pytest.fixture
def bo(cluster):
    return cluster.bo


@pytest.fixture(scope="module")
def closed():
    """A folder that only root may enter, with a file that no test may change."""
    (folder := PLACE / "closed").mkdir(mode=0o700)
    (folder / "file").write_text("root's")
    yield folder
    assert [(path.name, path.read_text()) for path in folder.iterdir()] == [("file", "root's")]
    assert (folder / "file").stat().st_uid == folder.stat().st_uid == 0


def test_a_job_has_its_owners_account_groups_limits_and_variables(ana, bo):
    shown = "grep -E '^(Uid|Gid|Groups|CapPrm|CapEff)' /proc/self/status"
    said = ana.output(f"{shown}; echo $HOME $USER $LOGNAME; ulimit -Sn; ulimit -Hn; touch made")
    uid = str(ana.uid)
    assert [line.split() for line in said.splitlines()] == [
        ["Uid:", *[uid] * 4],
        ["Gid:", *[uid] * 4],
        ["Groups:", uid, str(LAB)],
        ["CapPrm:", "0" * 16],
        ["CapEff:", "0" * 16],
        [str(ana.home), "ana", "ana"],
        ["700"],
        ["900"],
    ]
    assert (ana.home / "made").stat().st_uid == ana.uid
    assert bo.output("id -G; echo $USER", env={"USER": "chosen"}).split() == [str(bo.uid), "chosen"]


def test_jobs_that_follow_each_other_closely_never_share_an_account(ana, bo):
    jobs = [(user, user.submit("id -un", cpus=4)) for _ in range(4) for user in (ana, bo)]
    for user, job in jobs:
        assert user.wait(job).state == "succeeded"
        assert user.client.logs(job).strip() == user.name


def test_a_supervisor_is_forked_ahead_and_one_that_has_died_costs_no_job(cluster, ana, bo):
    def spares():
        servers = [server for agent in cluster.agents() for server in agent.children()]
        with suppress(psutil.NoSuchProcess):
            return [p for server in servers for p in server.children() if p.uids().real == 0]

    ana.output("true", workers=2, cpus=3)  # on both nodes
    waiting = wait_until(lambda: len(found := spares() or []) == 2 and found)
    supervisor, user = bo.output("echo $PPID; id -un").split()
    assert (int(supervisor) in [process.pid for process in waiting], user) == (True, "bo")
    for process in wait_until(lambda: len(found := spares() or []) == 2 and found):
        process.kill()
        process.wait(TIMEOUT)
    assert ana.output("id -un") == "ana\n"


def test_gangs_and_arrays_write_their_output_as_their_owner(ana):
    ana.output('touch "$TORCHELASTIC_ERROR_FILE"; id -un', workers=2, mode="gang", output="o/gang")
    assert ana.wait(ana.submit("id -un", array="0-1", output="o/array")).state == "succeeded"
    for name in ("gang", "array"):
        assert (ana.home / "o" / name).read_text() == "ana\nana\n"
        assert (ana.home / "o" / name).stat().st_uid == (ana.home / "o").stat().st_uid == ana.uid


def test_a_failure_keeps_its_streams_apart_and_its_last_lines(cluster, ana):
    status = ana.wait(job := ana.submit("echo out; echo err > /dev/stderr; exit 3"))
    assert (status.failure.exit_code, status.failure.output) == (3, "out\nerr\n")
    shown = cluster.shoal("logs", job)
    assert "out" in shown.stdout
    assert "could not be stored" not in shown.stdout + shown.stderr


def test_neither_reads_nor_signals_the_others_job(cluster, ana, bo):
    first = 'mkdir "$SHOAL_SCRATCH"; echo $$ $PPID "$SHOAL_SCRATCH"'
    with ana.running(first, env={"KEY": "anas-key"}) as (job, (pid, supervisor, scratch)):
        (log,) = cluster.home.glob(f"nodes/*/jobs/{job}/*.log")
        for attempt in (
            *(f"cat {path}" for path in (log, f"/proc/{pid}/environ", f"/proc/{pid}/fd/1")),
            *(f"ls {path}" for path in (scratch, Path(scratch).parents[1])),
            *(f"kill -TERM {process}" for process in (pid, supervisor)),
        ):
            said = bo.output(f"! {attempt}", env={"LC_ALL": "C"})
            assert "Permission denied" in said or "not permitted" in said, attempt
        with pytest.raises(Forbidden):
            bo.client.logs(job)
        assert "KEY=anas-key" in ana.output(f"tr '\\0' ' ' < /proc/{pid}/environ")
        assert ana.client.status(job).state == "running"
    assert not os.path.exists(scratch)


def test_an_elastic_job_trains_and_no_user_reads_the_clusters_state(cluster, ana, bo):
    train = "print(count(checkpoint=None), flush=True); wait_for('go')"
    (source := PLACE / "source").mkdir()
    job = ana.submit(counting.script(train), workers="2:2", cpus=3, mode="elastic")
    wait_until(lambda: ana.client.logs(job).count("5") == 2 or ana.client.status(job).reason)
    bo.output("true", ship=source)
    kept = {path.name for path in cluster.home.rglob("*")}
    assert {"token", "shoal.db", "agent.json"} <= kept
    assert list((cluster.home / "saves" / job).iterdir())
    for user in (ana, bo):
        found = user.output(f"find {cluster.home} -type f -readable -size +0 2>/dev/null; true")
        assert found == ""
    (ana.home / "go").touch()
    assert ana.wait(job).state == "succeeded"


def test_a_user_cannot_look_into_their_own_supervisor(ana):
    for part in ("environ", "mem", "fd/2"):
        assert "Permission denied" in ana.output(f"! LC_ALL=C cat /proc/$PPID/{part}")
    assert "only-for-root" not in ana.output("env")


def test_what_only_root_could_use_gives_the_users_own_error(ana, closed):
    (ana.home / "to-file").symlink_to(closed / "file")
    (ana.home / "to-folder").symlink_to(closed)
    for output in (closed / "file", closed / "new/file", "to-file", "to-folder/new", "/dev/stderr"):
        assert "Permission denied" in ana.failure("echo changed", output=output)
    for flags in ({}, {"output": "log"}):
        reason = ana.failure("touch new", directory=closed, **flags)
        assert f"in the directory '{closed}': Permission denied" in reason
    assert "Permission denied" in ana.failure([closed / "file"])


def test_links_in_a_jobs_folder_lead_root_nowhere(ana, closed):
    (source := PLACE / "shipped").mkdir()
    (source / "input").write_text("sent")
    script = f'cp input result; ln -s {closed}/file link; ln -s {closed} "$SHOAL_SCRATCH"; pwd'
    ana.wait(job := ana.submit(script, ship=source))
    folder = Path(ana.client.logs(job).strip())
    assert (folder / "input").stat().st_uid == ana.uid
    assert ana.client.fetch(job, "result", PLACE / "fetched").read_text() == "sent"
    os.link(closed / "file", folder / "hard")  # as a user can where the kernel allows it
    for name in ("link", "hard"):
        with pytest.raises(ShoalError, match=r"leads out|does not belong"):
            ana.client.fetch(job, name, PLACE / name)
    ana.output(f"mv {folder} {folder}.old; ln -s {closed} {folder}")
    with pytest.raises(ShoalError):
        ana.client.fetch(job, "file", PLACE / "leaked")
    assert not (PLACE / "leaked").exists()


def test_a_jobs_variables_reach_no_privileged_process(cluster, ana):
    (traces := PLACE / "traces").mkdir()
    traces.chmod(0o777)
    note = f"import os; open(f'{traces}/python.{{os.getpid()}}', 'w')"
    (PLACE / "site").mkdir()
    (PLACE / "site/sitecustomize.py").write_text(note)
    # With LD_DEBUG, every program that is loaded under these variables leaves a file.
    env = {"PYTHONPATH": f"{PLACE}/site", "LD_PRELOAD": "libm.so.6", "LD_DEBUG": "files"}
    env["LD_DEBUG_OUTPUT"] = f"{traces}/loaded"
    with ana.running(f"{sys.executable} -c 'print(1)'", env=env) as (job, _):
        assert ana.client.exec(job, ["true"], env=env).returncode == 0
        ours = [each for agent in cluster.agents() for each in (agent, *agent.children(True))]
        for process in (psutil.Process(cluster.process.pid), *ours):
            if psutil.pid_exists(process.pid) and 0 in process.uids():
                assert "LD_DEBUG" not in process.environ()
    assert {path.stem for path in traces.iterdir()} == {"python", "loaded"}
    assert {path.stat().st_uid for path in traces.iterdir()} == {ana.uid}


def test_an_exec_and_its_terminal_are_the_owners(cluster, ana, closed):
    with ana.running() as (job, _):
        assert ana.client.exec(job, ["id", "-un"]).stdout == b"ana\n"
        refused = ana.client.exec(job, ["ls"], directory=closed)
        assert (refused.returncode, b"Permission denied" in refused.stderr) == (127, True)
        env = {"SHOAL_ADDRESS": cluster.address, "SHOAL_TOKEN": cluster.client.add_token("ana")}
        said = cluster.ok("exec", job, "--pty", "--", "sh", "-c", "stat -c %U $(tty)", env=env)
        assert said.strip() == "ana"


def test_a_batch_script_and_its_steps_are_the_owners(cluster, ana, closed):
    cluster.ok("slurm", "install", cluster.directory / "bin")
    env = cluster.env | {
        "SHOAL_ADDRESS": cluster.address,
        "SHOAL_TOKEN": cluster.client.add_token("ana"),
        "PATH": f"{cluster.directory}/bin:/usr/bin:/bin",
    }

    def sbatch(*flags):
        script = "#!/bin/sh\nstat -c %U $0\nsrun id -un\n"
        options = {"cwd": ana.home, "env": env, "text": True, "capture_output": True}
        done = subprocess.run(
            ["sbatch", "--parsable", *flags], input=script, timeout=TIMEOUT, **options
        )
        assert done.returncode == 0, done
        return ana.wait(done.stdout.strip())

    assert sbatch("-N2", "-o", "batch.out").state == "succeeded"
    assert (ana.home / "batch.out").read_text() == "ana\n" * 3
    assert (ana.home / "batch.out").stat().st_uid == ana.uid
    refused = sbatch("-o", f"{closed}/file")
    assert refused.state == "failed"
    assert "Permission denied" in refused.reason + ana.client.logs(refused.id)


@pytest.mark.parametrize(
    ("user", "why"),
    [
        ("root", "no job may run as root"),
        ("daemon", "'daemon' is a system account"),
        ("nobody", "'nobody' is a system account"),
        ("cy", "'cy' has no Unix account"),
    ],
)
def test_a_job_of_no_person_is_refused_at_submission(cluster, user, why):
    with pytest.raises(JobRejected, match=why):
        cluster.client_of(user).submit(["true"])
