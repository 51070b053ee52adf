"""`scancel`, the commands of `scontrol` that change jobs, and what jobs wait for."""

import time

import pytest
from support.cli import wait_until

SLEEP = "exec sleep 600"


def state(slurm, job):
    return slurm.client.status(job).state


def await_text(slurm, name, text):
    wait_until(lambda: text in slurm.read(name))


def test_scancel_passes_over_ended_and_unknown_jobs(slurm):
    first, second = slurm.sbatch(SLEEP, "-H"), slurm.sbatch(SLEEP, "-H")
    slurm.ok("scancel", first)
    done = slurm.run("scancel", first, "99999", second, "--clusters=all")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert [state(slurm, job) for job in (first, second)] == ["cancelled"] * 2
    for words in (["-s", "USR1", first], ["99999.0"]):
        done = slurm.run("scancel", *words)
        assert (done.returncode, "Invalid job id specified" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "No job identification provided"),
        (["--me", ""], "No job identification provided"),
        (["-u", ""], "--user was given an empty value"),
        (["abc"], "Invalid job id"),
        (["--me", "-s", "NOPE"], "Unknown job signal"),
        (["-t", "nope"], "Invalid job state"),
    ],
    ids=str,
)
def test_scancel_cancels_nothing_on_a_bad_command_line(slurm, words, message):
    job = slurm.client.submit(["true"], hold=True)
    assert message in slurm.refused("scancel", *words)
    assert state(slurm, job) == "queued"


def test_scancel_selects_by_name_state_and_index(slurm):
    array = slurm.sbatch(SLEEP, "-J", "sweep", "--array=0-299%1")
    other = slurm.sbatch(SLEEP, "-J", "other", "-H")
    slurm.ok("scancel", f"{array}_[5-7]")
    assert slurm.client.status(array).array.counts["cancelled"] == 3
    slurm.ok("scancel", "-t", "PD", "-n", "sweep")
    counts = slurm.client.status(array).array.counts
    assert (counts["running"], counts["cancelled"], state(slurm, other)) == (1, 299, "queued")
    slurm.ok("scancel", "-i", other, input="n\n")
    assert state(slurm, other) == "queued"
    slurm.ok("scancel", "--me")
    assert [slurm.wait(job).state for job in (array, other)] == ["cancelled"] * 2


def test_a_user_changes_only_their_own_jobs(slurm):
    ben = {"SHOAL_TOKEN": slurm.client.add_token("ben")}
    theirs, own = slurm.sbatch(SLEEP, "-H"), slurm.sbatch(SLEEP, "-H", env=ben)
    assert "Access/permission denied" in slurm.refused("scancel", theirs, env=ben)
    assert "Access/permission denied" in slurm.refused("scontrol", "release", theirs, env=ben)
    slurm.ok("scancel", "-t", "PENDING", env=ben)
    assert [state(slurm, job) for job in (theirs, own)] == ["queued", "cancelled"]


def test_a_signal_reaches_the_steps_or_the_shell_and_a_step_is_cancelled_alone(slurm):
    job = slurm.sbatch("""
        trap 'echo shell USR1 >> log' USR1
        trap 'echo shell USR2 >> log' USR2
        srun bash -c 'for s in USR1 USR2; do trap "echo task $s >> log" $s; done
                      echo ready >> log; while :; do sleep 0.05; done' &
        while kill -0 $! 2> /dev/null; do wait $!; done
    """)
    await_text(slurm, "log", "ready")
    slurm.ok("scancel", job, "--signal", "SIGUSR1")
    await_text(slurm, "log", "USR1")
    slurm.ok("scancel", "-b", "-s", "USR2", job)
    await_text(slurm, "log", "USR2")
    slurm.ok("scancel", f"{job}.0")
    assert slurm.wait(job).state != "cancelled"
    assert slurm.read("log").splitlines() == ["ready", "task USR1", "shell USR2"]


def test_an_ended_job_is_requeued_with_its_first_environment(slurm):
    script = 'echo "$WORD ${SLURM_RESTART_COUNT:-0}" >> log; test -e mended'
    job = slurm.sbatch(script, env={"WORD": "first"})
    assert slurm.wait(job).state == "failed"
    slurm.write("mended", "")
    slurm.ok("scontrol", "requeuehold", job, env={"WORD": "second"})
    assert slurm.ok("squeue", "-h", "-j", job, "-o", "%t %r") == "PD JobHeldUser\n"
    assert "Job is pending execution" in slurm.refused("scontrol", "requeue", job)
    slurm.ok("scontrol", "release", job)
    assert slurm.wait(job).state == "succeeded"
    assert slurm.read("log") == "first 0\nfirst 1\n"
    assert "Job has already finished" in slurm.refused("scontrol", "hold", job)


def test_an_element_requeues_itself_and_its_exit_code_is_void(slurm):
    job = slurm.sbatch(
        """
        [ -n "$SLURM_RESTART_COUNT" ] && exit 0
        scontrol requeue $SLURM_JOB_ID; echo $? > answer; exit 3
        """,
        "--array=4",
    )
    assert (slurm.wait(job).state, slurm.read("answer")) == ("succeeded", "0\n")


def test_a_job_cannot_requeue_itself_out_of_a_cancel_or_against_its_word(slurm):
    job = slurm.sbatch("""
        trap 'scontrol requeue $SLURM_JOB_ID; echo $? > answer; exit' TERM
        echo ready > log; sleep 600 & wait
    """)
    never = slurm.sbatch(SLEEP, "--no-requeue")
    assert "presently disabled" in slurm.refused("scontrol", "requeue", never)
    await_text(slurm, "log", "ready")
    slurm.ok("scancel", job)
    assert (slurm.wait(job).state, slurm.read("answer")) == ("cancelled", "1\n")


def test_update_changes_names_limits_and_start_times(slurm):
    job = slurm.sbatch(SLEEP, "-t", "10", "--begin=now+1hour", "--array=0-5%1")
    assert slurm.ok("squeue", "-h", "-j", job, "-o", "%r") == "BeginTime\n"
    words = ["JobName=new name", "TimeLimit+=5", "arraytaskthrottle=2", "Comment=why"]
    slurm.ok("scontrol", "update", f"jobid={job}", *words)
    shown = slurm.ok("squeue", "-h", "-j", job, "-o", "%i|%j|%l|%k")
    assert shown == f"{job}_[0-5%2]|new name|15:00|why\n"
    slurm.ok("scontrol", "update", "job", job, "StartTime=now", "TimeLimit=UNLIMITED")
    wait_until(lambda: slurm.client.status(job).array.counts["running"] == 2)
    assert slurm.client.status(f"{job}_0").time_limit is None
    for words, message in [
        ([f"JobId={job}", "NumNodes=2"], "not supported: 'NumNodes=2'"),
        ([f"JobId={job}_0", "Dependency=singleton"], "no longer pending"),
        ([f"JobId={job}", f"Dependency=afterok:{job}"], "would wait for itself"),
        ([f"JobId={job}", "Partition=nope"], "Invalid partition name"),
        (["JobId=99999", "TimeLimit=5"], "Invalid job id specified for job 99999"),
    ]:
        assert message in slurm.refused("scontrol", "update", *words)


def test_dependencies_by_element_and_name_and_one_that_never_holds(slurm):
    first = slurm.sbatch('exit "$SLURM_ARRAY_TASK_ID"', "--array=0-1", "-J", "stage")
    second = slurm.sbatch("true", "--array=0-1", "-J", "stage", f"--dependency=aftercorr:{first}")
    last = slurm.sbatch("true", "-J", "stage", "--dependency=singleton")
    assert slurm.wait(f"{second}_0").state == "succeeded"
    slurm.wait(first)
    reasons = slurm.ok("squeue", "-h", "-j", f"{second},{last}", "-o", "%r")
    assert reasons.split() == ["DependencyNeverSatisfied", "Dependency"]
    assert "can no longer happen" in slurm.client.why(f"{second}_1").message
    slurm.ok("scontrol", "update", f"JobId={second}_1", "Dependency=")
    assert [slurm.wait(job).state for job in (second, last)] == ["succeeded"] * 2


def test_a_job_starts_at_its_begin_time_on_the_whole_of_its_node(slurm):
    soonest = time.time() + 1
    script = 'echo "$SLURM_CPUS_ON_NODE $SLURM_GPUS_ON_NODE"'
    job = slurm.sbatch(script, "--begin=now+2", "--exclusive", "--exclude=n1")
    assert slurm.output(job) == "4 2\n"
    status = slurm.client.status(job)
    assert (status.workers[0].node, status.started_at > soonest) == ("n2", True)


def test_a_node_is_drained_and_resumed(slurm):
    drain = ["scontrol", "update", "NodeName=n2", "State=DRAIN"]
    assert "must specify a reason" in slurm.refused(*drain)
    slurm.ok(*drain, "Reason=a new fan")
    assert slurm.ok("sinfo", "-hR", "-o", "%E") == "a new fan\n"
    assert "Reason=a new fan\n" in slurm.ok("scontrol", "show", "node", "n2")
    job = slurm.sbatch("true", "-w", "n2")
    assert slurm.client.why(job).reason == "nodes_unavailable"
    slurm.ok("scontrol", "update", "nodename=n2", "state=resume")
    assert slurm.wait(job).state == "succeeded"
