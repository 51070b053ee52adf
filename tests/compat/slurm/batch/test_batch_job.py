"""Batch jobs on a real cluster, submitted as specs: the launcher, the token and the signals."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from textwrap import dedent

import pytest
from support.cli import wait_until
from support.cluster import is_alive
from support.slurm import slurm_up

import shoal
from shoal.compat.slurm.batch import launcher
from shoal.compat.slurm.batch.details import Details
from shoal.compat.slurm.syntax import hostlists
from shoal.errors import Forbidden, Unauthenticated
from shoal.records.batch import LimitSignal, SignalTarget
from shoal.records.jobs import JobSpec
from shoal.resources import Resources


def submit(
    slurm, script, *arguments, details=None, nodes=1, environment=None, client=None, **fields
):
    spec = JobSpec(
        command=(*launcher.COMMAND, *arguments),
        script=dedent(script).lstrip("\n").encode(),
        is_batch=True,
        name="trial",
        directory=str(slurm.directory),
        environment={"PATH": slurm.env["PATH"]} | (environment or {}),
        annotations=(details or Details()).to_annotations(),
        min_workers=nodes,
        max_workers=nodes,
        nodes=nodes,
        **fields,
    )
    return (client or slurm.client)._jobs.submit(spec)


def test_the_script_runs_once_with_slurms_variables_and_none_of_torchruns(slurm):
    job = submit(slurm, "#!/bin/sh\necho ran=$1\nenv\n", "a b", nodes=2)
    lines = slurm.output(job).splitlines()
    assert slurm.wait(job).state == "succeeded"
    assert lines.count("ran=a b") == 1
    variables = dict(line.split("=", 1) for line in lines)
    assert not [name for name in variables if name.startswith(("RANK", "MASTER", "TORCH", "LC_"))]
    assert (variables["SLURM_JOB_ID"], variables["SLURM_TASKS_PER_NODE"]) == (job, "1(x2)")
    assert "SLURM_RESTART_COUNT" not in variables
    hosts = hostlists.expand(variables["SLURM_JOB_NODELIST"])
    assert len(set(hosts)) == 2
    assert hosts[0] == variables["SLURMD_NODENAME"]
    assert all(socket.gethostbyname(host).startswith("127.") for host in hosts)


def test_the_script_is_the_stored_bytes_whatever_the_jobs_python_settings(slurm):
    slurm.write("msgspec.py", "raise SystemExit('shadowed')")
    script = '#!/bin/sh\nyes | head -1\necho "$PYTHONHOME $LC_CTYPE é"\ncat\nexit 3\n'
    job = submit(slurm, script, environment={"PYTHONPATH": ".", "PYTHONHOME": "/nowhere"})
    assert slurm.output(job) == "y\n/nowhere  é\n"
    status = slurm.wait(job)
    assert (status.state, status.exit_code, status.requeues) == ("failed", 3, 0)


@pytest.mark.parametrize(("appends", "kept"), [(False, ""), (True, "old\n")])
def test_output_files_are_truncated_or_appended_to_and_their_folders_made(slurm, appends, kept):
    slurm.write("trial.out", "old\n")
    details = Details(stdout="%x.out", stderr="new/%j.err", appends=appends)
    slurm.wait(job := submit(slurm, "#!/bin/sh\necho out; echo err >&2", details=details))
    assert (slurm.read("trial.out"), slurm.read(f"new/{job}.err")) == (f"{kept}out\n", "err\n")


def test_a_script_that_cannot_start_says_why(slurm):
    unwritable = submit(slurm, "#!/bin/sh\n", details=Details(stdout="/dev/null/x"))
    assert "'#!/no/such'" in slurm.output(submit(slurm, "#!/no/such\n"))
    assert "cannot open '/dev/null/x'" in slurm.wait(unwritable).failure.output


SHOWS_TOKEN = '#!/bin/sh\necho "$SHOAL_ADDRESS $SHOAL_TOKEN $SLURM_RESTART_COUNT."\nsleep 100'


def credentials(slurm, job, ending=" .\n"):
    wait_until(lambda: slurm.read(f"slurm-{job}.out").endswith(ending))
    return slurm.read(f"slurm-{job}.out").split()[:2]


def test_a_jobs_token_acts_as_its_owner_for_one_run_and_never_as_an_admin(slurm):
    job = submit(slurm, SHOWS_TOKEN)
    address, token = credentials(slurm, job)
    own = shoal.Client(address, token)
    assert own.status(job).command is not None
    with pytest.raises(Forbidden):
        own.add_token("eve")
    with pytest.raises(Unauthenticated):
        shoal.Client(address, token[:-1] + "x").status(job)
    own.requeue(job)
    second = shoal.Client(*credentials(slurm, job, " 1.\n"))
    with pytest.raises(Unauthenticated, match="is over"):
        own.status(job)
    second.cancel(job)
    status = slurm.wait(job)
    assert (status.cancelled_by, status.requeues) == (status.user, 1)
    with pytest.raises(Unauthenticated, match="is over"):
        second.status(job)


def test_revoking_a_user_revokes_the_tokens_of_their_jobs(slurm):
    job = submit(slurm, SHOWS_TOKEN, client=slurm.cluster.client_of("ana"))
    own = shoal.Client(*credentials(slurm, job))
    assert own.status(job).user == "ana"
    slurm.cluster.ok("tokens", "revoke", "ana")
    with pytest.raises(Unauthenticated, match="revoked"):
        own.status(job)


def test_other_users_see_only_the_public_annotations(slurm):
    job = submit(slurm, "#!/bin/sh\n", details=Details(partition="p", comment="secret"))
    assert Details.of(slurm.wait(job).annotations).comment == "secret"
    seen = slurm.cluster.client_of("bo").status(job)
    assert (Details.of(seen.annotations), seen.directory) == (Details(partition="p"), None)


TRAPS = """
    #!/bin/bash
    trap 'echo warned' USR1
    sleep 100 &
    echo ready
    wait; kill -0 $! && echo "child lives"; wait
"""


def test_the_shell_alone_is_signalled_before_the_limit_ends_the_job(slurm):
    warning = LimitSignal(signal.SIGUSR1.value, 1, SignalTarget.SHELL)
    job = submit(slurm, TRAPS, time_limit=4, limit_signal=warning)
    assert slurm.output(job).splitlines()[:3] == ["ready", "warned", "child lives"]
    assert slurm.wait(job).cause == "time_limit"
    assert slurm.output(job).count(" DUE TO TIME LIMIT ***\n") == 1


def test_a_requeue_and_a_cancel_are_each_noted_once_in_the_error_file(slurm):
    details = Details(stderr="err", appends=True)
    job = submit(slurm, "#!/bin/sh\necho up; exec sleep 100", details=details, nodes=2)
    for runs, stop in enumerate([slurm.client.requeue, slurm.client.cancel], 1):
        wait_until(lambda runs=runs: slurm.read(f"slurm-{job}.out") == "up\n" * runs)
        stop(job)
    slurm.wait(job)
    line = rf"slurmstepd: error: \*\*\* JOB {job} ON \S+ CANCELLED AT [-\d]+T[:\d]+(.*) \*\*\*\n"
    assert re.fullmatch(line * 2, slurm.read("err")).groups() == (" DUE TO JOB REQUEUE", "")


def test_a_missing_directory_is_warned_of_and_fails_the_job(slurm):
    done = slurm.run("sbatch", "--parsable", "--chdir=missing", "--wrap=true")
    assert f"no directory {slurm.directory}/missing" in done.stderr
    assert "Choose one that every node has" in slurm.wait(done.stdout.strip()).reason


def test_a_job_over_its_memory_has_that_as_its_cause(slurm):
    script = f"#!{sys.executable}\nimport time\nheld = b'x' * (200 << 20)\ntime.sleep(100)"
    job = submit(slurm, script, resources=Resources.of(1, 100 << 20))
    assert slurm.wait(job).cause == "memory"
    assert "oom-kill" in slurm.output(job)


@pytest.mark.long
def test_a_signal_that_falls_due_while_the_controller_is_down_is_not_lost(slurm):
    warning = LimitSignal(signal.SIGUSR1.value, 596, SignalTarget.SHELL)
    job = submit(slurm, TRAPS, time_limit=600, limit_signal=warning)
    wait_until(lambda: slurm.read(f"slurm-{job}.out"))
    due = slurm.client.status(job).started_at + 4
    slurm.cluster.kill()
    wait_until(lambda: time.time() > due)
    slurm.cluster.start()
    wait_until(lambda: "warned" in slurm.read(f"slurm-{job}.out"))


@pytest.mark.long
def test_training_runs_in_a_batch_script(slurm):
    script = f"""
        #!{sys.executable}
        import shoal
        print(shoal.world().size, shoal.should_stop())
    """
    assert slurm.output(submit(slurm, script)) == "1 False\n"


@pytest.mark.long
def test_a_job_reaches_a_controller_with_tls_and_is_not_given_its_key(tmp_path, monkeypatch):
    pem = tmp_path / "both.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=head -keyout - -out -"
    pem.write_bytes(subprocess.run(request.split(), capture_output=True, check=True).stdout)
    with slurm_up(tmp_path, flags=["--cert", pem, "--key", pem]) as slurm:
        monkeypatch.setenv("SHOAL_HOME", str(slurm.cluster.home))
        slurm.cluster.client = shoal.Client()
        script = '#!/bin/sh\ncat "$SHOAL_JOB_CERTIFICATE"; python -m shoal status $SHOAL_JOB_ID'
        output = slurm.output(job := submit(slurm, script))
        assert slurm.wait(job).state == "succeeded", output
    assert "BEGIN CERTIFICATE" in output
    assert "KEY" not in output


def test_a_script_that_is_edited_while_its_job_waits_runs_as_it_was_submitted(slurm):
    slurm.write("job.sh", "#!/bin/sh\necho first\n")
    job = slurm.ok("sbatch", "--parsable", "--hold", "job.sh").strip()
    slurm.write("job.sh", "#!/bin/sh\necho second\n")
    slurm.client.release(job)
    assert slurm.output(job) == "first\n"


def test_the_scripts_end_ends_its_steps_on_every_node(slurm):
    script = """
        srun sh -c 'trap "" TERM; echo $$ >> pids; exec sleep 100' &
        until [ "$(cat pids 2>/dev/null | wc -l)" = 2 ]; do sleep 0.1; done
    """
    assert slurm.wait(slurm.sbatch(script, "-N2")).state == "succeeded"
    assert [is_alive(int(pid)) for pid in slurm.read("pids").split()] == [False, False]


@pytest.mark.long
@pytest.mark.parametrize(
    ("flag", "state"), [("--requeue", "succeeded"), ("--no-requeue", "failed")]
)
def test_a_lost_node_requeues_a_job_although_its_script_exits_0(tmp_path, flag, state):
    script = """
        echo run ${SLURM_RESTART_COUNT:-0}
        [ -n "$SLURM_RESTART_COUNT" ] || srun sh -c 'echo >> up; exec sleep 100'
        true
    """
    with slurm_up(tmp_path) as slurm:
        job = slurm.sbatch(script, "-N2", "--open-mode=append", flag)
        wait_until(lambda: slurm.read("up") == "\n\n")
        second = slurm.client.status(job).workers[1].node
        os.kill(next(n.pid for n in slurm.client.nodes() if n.name == second), signal.SIGKILL)
        status = slurm.wait(job)
        assert status.state == state
        assert [status.cause, *(run.cause for run in status.past_runs)][-1] == "node_lost"
        assert ("run 1" in slurm.output(job)) == (flag == "--requeue")
