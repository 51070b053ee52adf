"""A Snakemake workflow with its Slurm executor."""

import shutil

import pytest

PACKAGES = ["snakemake", "snakemake-executor-plugin-slurm"]

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]

SNAKEMAKE = [
    *("snakemake", "--executor=slurm", "--jobs=2", "--scheduler=greedy"),
    *("--seconds-between-status-checks=1", "--slurm-init-seconds-before-status-checks=2"),
]


def test_a_workflow_runs_each_rule_as_a_job(slurm):
    before = {job.id for job in slurm.client.jobs()}
    slurm.ok(*SNAKEMAKE, "--slurm-efficiency-report", timeout=350)
    assert slurm.read("total.txt") == "part 1 on 2 CPUs\npart 2 on 2 CPUs\n1 GPU\n"
    assert [job.state for job in slurm.client.jobs() if job.id not in before] == ["succeeded"] * 3
    [report] = slurm.directory.rglob("efficiency_report_*.csv")
    assert "rule_total" in report.read_text()


def test_it_can_poll_squeue_and_send_its_script_on_stdin(slurm):
    flags = ["--slurm-status-command=squeue", "--slurm-pass-command-as-script"]
    slurm.ok(*SNAKEMAKE, *flags, "part-1.txt", timeout=350)
    assert slurm.read("part-1.txt") == "part 1 on 2 CPUs\n"


def test_it_can_submit_a_rule_as_an_array(slurm):
    targets = ["element-a.txt", "element-b.txt"]
    slurm.ok(*SNAKEMAKE, "--slurm-array-jobs=element", "--latency-wait=60", *targets, timeout=350)
    assert sorted(map(slurm.read, targets)) == ["1\n", "2\n"]


def test_a_failed_rule_is_reported_under_an_account(slurm):
    # Snakemake checks an account with these two commands, and takes silence for consent.
    (tools := slurm.directory / "bin").mkdir()
    for name in ("sacctmgr", "sshare"):
        (tools / name).symlink_to(shutil.which("true"))
    slurm.env["PATH"] += f":{tools}"
    account = ["--default-resources", "slurm_account=lab"]
    done = slurm.run(*SNAKEMAKE, "never.txt", *account, timeout=350)
    assert done.returncode == 1
    assert "SLURM status is: 'FAILED'" in done.stderr
