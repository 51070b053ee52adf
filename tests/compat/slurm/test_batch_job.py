"""Batch jobs on a real cluster, submitted as specs: the launcher, the token and the signals."""

import socket
from textwrap import dedent

from shoal.compat.slurm import hostlists, launcher
from shoal.compat.slurm.details import Details
from shoal.records.jobs import JobSpec


def submit(slurm, script, *arguments, details=None, nodes=1, environment=None, **fields):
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
    return slurm.client._jobs.submit(spec)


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
