"""`sbatch` and `shoal slurm install`, as a user runs them."""

import os
import sys

import pytest
from support.slurm import TWO_NODES

from shoal.compat.slurm import COMMANDS
from shoal.compat.slurm.install import install
from shoal.errors import InvalidArgument


def test_a_script_is_submitted_with_its_arguments_and_options(slurm):
    slurm.write(
        "job.sh",
        """
        #!/bin/bash
        #SBATCH -n 6 --time=1 --mem=1G --gres=gpu:1 --mail-type=END -o %x.out
        echo "$* $SLURM_NTASKS $SLURM_TASKS_PER_NODE $SLURM_MEM_PER_NODE $SLURM_SUBMIT_DIR"
        #SBATCH -c 9
        """,
    )
    variables = {"SBATCH_TIMELIMIT": "2", "SBATCH_MEM_PER_NODE": "3G"}
    done = slurm.run("sbatch", "--mem=2G", "job.sh", "--time=9", "a b", env=variables)
    job = done.stdout.split()[-1]
    assert done.stdout == f"Submitted batch job {job}\n"
    lost, ignored = done.stderr.splitlines()
    assert lost.startswith("sbatch: warning: #SBATCH on line 4 is ignored")
    assert ignored.startswith("sbatch: warning: --mail-type is ignored")
    status = slurm.wait(job)
    assert (status.time_limit, status.nodes, status.per_worker.gpus) == (120, 2, 1)
    assert slurm.read("job.sh.out") == f"--time=9 a b 6 3(x2) 2048 {slurm.directory}\n"


def test_wait_exits_with_the_highest_code_of_an_array(slurm):
    done = slurm.run("sbatch", "-W", "-a", "0,3,2", "--wrap", "exit $SLURM_ARRAY_TASK_ID")
    assert done.returncode == 3
    assert slurm.run("sbatch", "-W", "--wrap", "kill -9 $$").returncode == 1


@pytest.mark.parametrize(
    ("export", "expected"),
    [
        ("ALL,A=new", "new b 29400 - - function"),
        ("A=new,B", "new b - login - -"),
        ("NONE", "- - - login - -"),
    ],
)
def test_export_chooses_the_variables(slurm, export, expected):
    slurm.write(".profile", "echo noise; export FROM=login\n")
    variables = {"A": "a", "B": "b", "MASTER_PORT": 29400, "BASH_FUNC_f%%": "() { echo function; }"}
    variables |= {"HOME": slurm.directory, "SHELL": "/bin/sh"}
    variables |= {"SLURM_JOB_ID": 999, "SLURM_NTASKS": 7}
    script = """
        command -v srun > /dev/null || exit
        echo ${A:--} ${B:--} ${MASTER_PORT:--} ${FROM:--} ${SLURM_NTASKS:--} $(f 2>&- || echo -)
    """
    job = slurm.sbatch(script, f"--export={export}", env=variables)
    assert slurm.output(job) == f"{expected}\n"


def test_a_job_keeps_the_submitters_locale(slurm):
    slurm.env = {k: v for k, v in slurm.env.items() if not k.startswith(("LC_", "LANG"))}
    assert slurm.output(slurm.sbatch("echo ${LC_CTYPE-unset}")) == "unset\n"


def test_nothing_is_submitted_by_a_refusal_or_a_test(slurm):
    before = len(slurm.client.jobs())
    assert "2 processors" in slurm.run("sbatch", "--test-only", "-n2", "--wrap=true").stderr
    for flags, message in [
        (["--test-only", "-c9", "--wrap=true"], "Batch job submission failed: the job needs"),
        (["--wrap=true", "x"], "Script arguments not permitted"),
        (["gone.sh"], "Unable to open file gone.sh"),
        (["/dev/zero"], "at most 4 MiB"),
    ]:
        error = slurm.refused("sbatch", *flags)
        assert error.startswith("sbatch: error: ")
        assert message in error
    assert len(slurm.client.jobs()) == before


@pytest.mark.parametrize(("flag", "code"), [("-t1h", 255), ("--nope", 255), ("-a5-1", 1)])
def test_a_wrong_option_gives_slurms_exit_code(slurm, flag, code):
    assert slurm.run("sbatch", flag, "--wrap=true").returncode == code


def test_a_reload_brings_the_configs_partitions(slurm):
    slurm.cluster.configure(f"{TWO_NODES}\n[slurm]\npartitions = {{ short = {{}} }}\n")
    slurm.client.reload()
    done = slurm.run("sbatch", "--parsable", "-p", "short", "--wrap", "echo $SLURM_JOB_PARTITION")
    assert (done.stderr, slurm.output(done.stdout.strip())) == ("", "short\n")


def test_install_replaces_only_its_own_files(tmp_path):
    install(tmp_path)
    install(tmp_path)
    assert sorted(os.listdir(tmp_path)) == sorted(COMMANDS)
    (tmp_path / "srun").write_text("another program")
    with pytest.raises(InvalidArgument, match="already has srun"):
        install(tmp_path)
    assert (tmp_path / "srun").read_text() == "another program"


def test_the_commands_run_from_any_path_and_ignore_a_jobs_modules(slurm, tmp_path, monkeypatch):
    (tmp_path / "a venv").symlink_to(sys.prefix)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "a venv" / "bin" / "python"))
    install(tmp_path / "bin")
    slurm.write("shoal.py", "raise SystemExit(9)")
    for sbatch in ("sbatch", tmp_path / "bin" / "sbatch"):
        assert slurm.ok(sbatch, "--version", env={"PYTHONPATH": tmp_path}).startswith("slurm ")


def test_a_dependency_on_an_unknown_job_counts_as_met_with_a_warning(slurm):
    done = slurm.run("sbatch", "--parsable", "-d", "afterok:9998,afternotok:9999", "--wrap=true")
    assert "job 9998 counts as met" in done.stderr
    assert "job 9999 counts as met" in done.stderr
    assert slurm.wait(done.stdout.strip()).state == "succeeded"


def test_a_script_from_stdin_is_listed_as_sbatch_and_has_no_name_in_its_variables(slurm):
    job = slurm.sbatch("echo ${SLURM_JOB_NAME-unset}")
    assert (slurm.output(job), slurm.wait(job).name) == ("unset\n", "sbatch")


def test_the_listings_follow_a_begin_time_and_a_drained_node(slurm):
    job = slurm.sbatch("true", "--begin=2099-01-02T03:04:05")
    assert "2099-01-02T03:04:05" in slurm.ok("squeue", "--start", "-j", job)
    slurm.ok("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=disk")
    try:
        assert set(slurm.ok("sinfo", "-hN", "-o%t").split()) == {"drain", "idle"}
    finally:
        slurm.ok("scontrol", "update", "NodeName=n2", "State=RESUME")


def test_sacct_shows_only_the_step_that_is_named(slurm):
    slurm.wait(job := slurm.sbatch("true"))
    assert slurm.ok("sacct", "-nPoJobID", "-j", f"{job}.batch") == f"{job}.batch\n"
    assert slurm.ok("sacct", "-nPoJobID", "-j", f"{job}.3") == ""


def test_tasks_that_no_number_of_nodes_holds_are_refused_with_the_rule(slurm):
    assert "no number of nodes from 1 to 2" in slurm.refused("sbatch", "-n9", "--wrap=true")
