"""What `sacct` and `squeue -s` show of steps, requeues and cancels."""

import os
import re
import sys

from support.cli import wait_until


def test_steps_are_listed_under_their_own_run(slurm):
    job = slurm.sbatch(
        """
        if [ -z "$SLURM_RESTART_COUNT" ]; then
            srun -J early true; scontrol requeue $SLURM_JOB_ID; sleep 600
        fi
        srun -N1 -n1 -J small sh -c 'exit 2'
        srun -J wide sh -c 'touch up$SLURM_PROCID; exec sleep 600'
        """,
        *("-N2", "-Jsteps"),
    )
    wait_until(lambda: len(list(slurm.directory.glob("up?"))) == 2)
    running = slurm.ok("squeue", "-hs", "-j", job, "-o", "%i %j %A").splitlines()
    assert running == [f"{job}.2 wide 2", f"{job}.batch batch 1"]
    slurm.ok("scancel", job)
    slurm.wait(job)

    def rows(*flags):
        printed = slurm.ok("sacct", "-nP", "-o", "JobName,State,ExitCode,NNodes", *flags)
        return [line.split("|") for line in printed.splitlines()]

    last = rows("-j", job)
    assert [row[0] for row in last] == ["steps", "batch", "small", "wide"]
    assert last[0] == ["steps", f"CANCELLED by {os.getuid()}", "0:0", "2"]
    assert last[2] == ["small", "FAILED", "2:0", "1"]
    assert last[3][1] == "CANCELLED"
    assert rows("-j", f"{job}.1") == [last[2]]
    assert rows("-Dj", job) == [
        ["steps", "REQUEUED", "0:0", "2"],
        ["batch", "CANCELLED", "0:0", "1"],
        ["early", "COMPLETED", "0:0", "2"],
        *last,
    ]


def test_a_name_cannot_break_a_line_or_steer_the_terminal(slurm):
    job = slurm.sbatch("true", "-H", "-J", "a\nb\x1b[2J")
    assert slurm.ok("squeue", "-hj", job, "-o%j") == "a\\x0ab\\x1b[2J\n"
    assert slurm.ok("sacct", "-nPj", job, "-oJobName") == "a\\x0ab\\x1b[2J\n"


def test_the_memory_and_cpu_time_of_a_steps_task_are_on_the_scripts_line(slurm):
    work = "import time\nx = b'x' * (100 << 20)\nwhile time.process_time() < 0.5: pass"
    (slurm.directory / "work.py").write_text(work)
    slurm.wait(job := slurm.sbatch(f"srun {sys.executable} work.py", "--mem=300M"))
    printed = slurm.ok("sacct", "-nPj", job, "-oMaxRSS,TotalCPU").splitlines()
    whole, script, step = (line.split("|") for line in printed)
    assert (whole, step) == (["", script[1]], ["", "00:00:00"])
    assert 100 << 10 < int(script[0].removesuffix("K")) < 300 << 10
    assert 0.5 < float(re.fullmatch(r"00:(\d\d\.\d{3})", script[1])[1]) < 10
