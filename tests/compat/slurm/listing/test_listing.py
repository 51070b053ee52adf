"""`squeue`, `sacct`, `sinfo` and `scontrol show`, on a real cluster."""

import os
import re

import pytest
from support.cli import wait_until
from support.slurm import Slurm

from shoal.compat.slurm.syntax.ids import numeric_id


@pytest.fixture(scope="module")
def shell(slurm_cluster, tmp_path_factory):
    return Slurm(slurm_cluster, tmp_path_factory.mktemp("listing"))


@pytest.fixture(scope="module")
def jobs(shell):
    """Jobs in each state by their names, which the tests only read. They leave one CPU free."""

    def submit(name, script, *flags):
        found[name] = shell.sbatch(script, "-J", name, *flags)
        return found[name]

    found = {}
    shell.wait(submit("done", "true", "--mem=1000", "-t", "90", "--comment=a note"))
    shell.wait(submit("fails", "exit 3"))
    shell.wait(submit("killed", "kill -9 $$"))
    running = submit("running", "touch up; sleep 600", "-N2", "-c3", "--gres=gpu:1", "-t", "1-2")
    wait_until((shell.directory / "up").exists)
    submit("array", "[ $SLURM_ARRAY_TASK_ID = 0 ] || { touch one; sleep 600; }", "-a0-300%1")
    wait_until((shell.directory / "one").exists)
    submit("first", "true", "-c4")
    submit("second", "true", "-c4")
    submit("held", "true", "-H")
    submit("after", "true", f"-dafterok:{running}")
    submit("never", "true", f"-dafterok:{found['fails']}")
    submit("later", "true", "--begin=now+1hour")
    shell.client.cancel(submit("dropped", "true", "-H", "-a1-3,7"))
    yield found
    shell.cancel_all()


def test_squeue_gives_each_unfinished_job_its_state_and_reason(shell, jobs):
    assert shell.ok("squeue", "-h", "--me", "-o", "%j %t %r", "-Si").splitlines() == [
        "running R None",
        "array R None",
        "array PD JobArrayTaskLimit",
        "first PD Resources",
        "second PD Priority",
        "held PD JobHeldUser",
        "after PD Dependency",
        "never PD DependencyNeverSatisfied",
        "later PD BeginTime",
    ]


def test_squeue_has_the_layout_of_slurm(shell, jobs):
    user = shell.client.status(jobs["held"]).user[:8]
    assert shell.ok("squeue", "-j", jobs["held"]).splitlines() == [
        "             JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)",
        f"{jobs['held']:>18}   default     held {user:>8} PD       0:00      1 (JobHeldUser)",
    ]
    fields = "NumNodes:3,NumCPUs:.3|,TimeLimit:,tres-per-node:.12"
    assert shell.ok("squeue", "-hn", "running", "-O", fields) == "2    6|1-02:00:00  gres:gpu:1\n"


def test_waiting_elements_fold_unless_they_are_asked_for(shell, jobs):
    array = jobs["array"]
    assert shell.ok("squeue", "-hj", array, "-o%i").split() == [f"{array}_[2-300%1]", f"{array}_1"]
    unfolded = shell.ok("squeue", "-hrj", array, "-o%i", "-Si").split()
    assert unfolded == [f"{array}_{index}" for index in range(1, 301)]
    assert shell.ok("squeue", "-hj", numeric_id(f"{array}_250"), "-o%i") == f"{array}_250\n"
    assert shell.ok("sacct", "-o", "JobID,State", "-XP", "-j", array).splitlines() == [
        "JobID|State",
        f"{array}_0|COMPLETED",
        f"{array}_1|RUNNING",
        f"{array}_[2-300%1]|PENDING",
    ]


def test_a_wait_loop_sees_nothing_of_an_ended_job_and_an_error_for_an_unknown_one(shell, jobs):
    assert shell.ok("squeue", "-h", "-j", jobs["done"]) == ""
    assert shell.ok("squeue", "-h", "-t", "all", "-n", "done,fails", "-o", "%t").split() == [
        "CD",
        "F",
    ]
    assert "Invalid job id specified" in shell.refused("squeue", "-j", "99999")


def test_sacct_shows_how_jobs_and_their_scripts_ended(shell, jobs):
    done, fails, killed, dropped = (jobs[n] for n in ("done", "fails", "killed", "dropped"))
    asked = ["-j", f"{done},{fails}", "-j", killed, "-j", dropped]
    assert shell.ok("sacct", "-nP", "-o", "jobid,state,exit", *asked).splitlines() == [
        f"{done}|COMPLETED|0:0",
        f"{done}.batch|COMPLETED|0:0",
        f"{fails}|FAILED|3:0",
        f"{fails}.batch|FAILED|3:0",
        f"{killed}|FAILED|0:9",
        f"{killed}.batch|CANCELLED|0:9",
        f"{dropped}_[1-3,7]|CANCELLED by {os.getuid()}|0:0",
    ]


def test_sacct_pads_and_cuts_its_columns(shell, jobs):
    printed = shell.ok("sacct", "-X", "--name=done", "-o", "JobName%-6,Comment%4,ReqMem,Timelimit")
    assert printed.splitlines() == [
        "JobNam Comm     ReqMem  Timelimit ",
        "------ ---- ---------- ---------- ",
        "done   a n+      1000M   01:30:00 ",
    ]


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("-s F", "fails killed"),
        ("-s r", "running array"),
        ("-S now-1hour -E now --name held,done -M all", "done held"),
        ("-S now-2hours -E now-1hour", ""),
        ("-u nobody", ""),
    ],
)
def test_sacct_selects(shell, jobs, flags, names):
    assert shell.ok("sacct", "-nXPo", "JobName", *flags.split()).split() == names.split()


def test_scontrol_shows_a_job_with_its_files_and_hosts(shell, jobs):
    printed = shell.ok("scontrol", "-o", "show", f"job={jobs['running']}")
    shown = dict(word.split("=", 1) for word in printed.split())
    assert printed.count("\n") == 1
    assert (shown["JobState"], shown["TimeLimit"]) == ("RUNNING", "1-02:00:00")
    assert shown["StdOut"] == f"{shell.directory}/slurm-{jobs['running']}.out"
    hosts = shell.ok("scontrol", "show", "hostname", env={"SLURM_JOB_NODELIST": shown["NodeList"]})
    assert hosts.split()[0] == shown["BatchHost"]
    assert sorted(hosts.split()) == shell.ok("sinfo", "-hN", "-o%N").split()


def test_sinfo_groups_the_nodes_that_its_columns_do_not_tell_apart(shell, jobs):
    header, *rows = shell.ok("sinfo").splitlines()
    assert header == "PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST"
    assert [row.rpartition(" ")[0] for row in rows] == [
        "default*     up   infinite      1    mix",
        "default*     up   infinite      1  alloc",
    ]
    assert shell.ok("sinfo", "-ho", "%P %D %C %G %m") == "default* 2 7/1/0/8 gpu:2 8192\n"
    partition = shell.ok("scontrol", "show", "partition")
    assert re.match(r"PartitionName=default\n.*TRES=cpu=8,mem=16G.*gres/gpu=4", partition, re.S)
    assert "AllocTRES=cpu=" in shell.ok("scontrol", "show", "node", "n1")


def test_another_user_sees_a_job_but_not_its_paths_or_comment(shell, jobs):
    other = {"SHOAL_TOKEN": shell.client.add_token("other")}
    asked = ["squeue", "-htall", "-j", jobs["done"], "-o", "%j|%k|%Z|%o"]
    assert shell.ok(*asked, env=other) == "done|(null)|(null)|(null)\n"
    assert shell.ok(*asked) == f"done|a note|{shell.directory}|(null)\n"
    assert shell.ok("sacct", "-n", env=other) == ""


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("squeue -t sleeping", "Invalid job state"),
        ("squeue -j 12x", "Invalid job id"),
        ("squeue -o %99999999999i", "characters wide"),
        ("squeue -O colour", "Invalid format"),
        ("sacct -o colour", "Invalid field"),
        ("sacct -S soon", "Invalid time"),
        ("sacct -nu me -o Account%256 | tail -1", "invalid option"),
        ("scontrol reboot", "invalid keyword"),
        ("scontrol show hostnames", "host list is empty"),
        ("scontrol show node n9", "not found"),
    ],
)
def test_a_wrong_command_line_is_refused_with_its_cause(shell, line, cause):
    assert cause in shell.refused(*line.split())
