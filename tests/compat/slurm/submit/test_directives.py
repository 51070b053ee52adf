"""`#SHOAL` lines: what they make of a batch job, and real jobs that are elastic or heed notice."""

import pytest
from support.cli import wait_until
from support.counting import script
from support.slurm import TWO_NODES, slurm_up

from shoal.compat.slurm.batch.details import Details
from shoal.compat.slurm.submit import directives
from shoal.errors import InvalidArgument
from shoal.records.jobs import JobSpec
from shoal.resources import Resources


@pytest.fixture(scope="module")
def slurm_cluster(tmp_path_factory):
    config = f'[preemption]\ngrace = "10m"\n{TWO_NODES}'
    with slurm_up(tmp_path_factory.mktemp("cluster"), config) as slurm:
        yield slurm.cluster


def applied(lines, gpus=4):
    details = Details(tasks=(4, 4), variables={"SLURM_NTASKS": "8", "SLURM_SUBMIT_DIR": "/d"})
    spec = JobSpec(
        command=("x",),
        is_batch=True,
        nodes=2,
        min_workers=2,
        max_workers=2,
        resources=Resources.of(8, 4 << 30, gpus),
        annotations=details.to_annotations(),
    )
    return directives.apply(f"#!/bin/sh\n{lines}\n".encode(), spec)


def test_a_range_makes_each_task_an_elastic_worker():
    spec = applied("#SHOAL -n 2:8  # as many as fit")
    assert (spec.mode, spec.min_workers, spec.max_workers) == ("elastic", 2, 8)
    assert spec.resources == Resources.of(2, 1 << 30, 1)
    assert Details.of(spec.annotations).variables == {"SLURM_NTASKS": "1", "SLURM_SUBMIT_DIR": "/d"}


def test_tasks_that_share_a_gpu_are_one_worker():
    assert applied("#SHOAL -n 1:2 --cpus 3", gpus=1).resources == Resources.of(3, 4 << 30, 1)


def test_notice_leaves_it_a_batch_job():
    spec = applied("#SHOAL --grace 2m\n#SHOAL --on-time-limit=requeue")
    assert (spec.is_batch, spec.grace, spec.on_time_limit) == (True, 120, "requeue")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-n 4", "line 2.*takes a range"),
        ("-n 8:2", "minimum above its maximum"),
        ("--notice-signal KILL", "can catch"),
        ("--grace soon", "line 2.*soon"),
        ("--array 1-2", "line 2.*It takes -n"),
        ("\u2013n 2:8", "typographic dash"),
        ("--queue 'a", "line 2.*quotation"),
        ("--gpus 1", "Add -n MIN:MAX"),
        ("-n 1:2 --gpus many", "takes a number"),
    ],
)
def test_a_bad_line_is_refused(line, cause):
    with pytest.raises(InvalidArgument, match=cause):
        applied(f"#SHOAL {line}")
    with pytest.raises(InvalidArgument, match=cause):
        directives.options_of(f"#!/bin/sh\n#SHOAL {line}\n".encode())


def test_a_line_after_the_first_command_is_ignored_with_a_warning(capsys):
    assert applied("##SHOAL -n 1:2\ntrue\n#SHOAL -n 2:8").is_batch
    assert capsys.readouterr().err.count("line 4 is ignored") == 1


def test_an_elastic_script_survives_the_death_of_a_task(slurm):
    body = """
        def die_once():
            if shoal.current().iteration == 2 and not os.path.exists("died"):
                Path("died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        print("counted", count(on_update=die_once), "in", os.environ["SLURM_NTASKS"])
    """
    slurm.write("train.py", script(body)[-1])
    job = slurm.sbatch("#SBATCH -n4\n#SHOAL -n 2:2\nsrun python train.py")
    assert "counted 5 in 1" in slurm.output(job)
    assert (slurm.wait(job).state, slurm.wait(job).mode) == ("succeeded", "elastic")
    assert len(slurm.cluster.events(job, "worker_failed")) == 1


HEEDING = """
    import itertools, os, time
    from pathlib import Path
    import shoal

    rank, ranks = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    if "SLURM_RESTART_COUNT" in os.environ:
        raise SystemExit
    for step in itertools.count(1):
        Path(f"at.{step}.{rank}").touch()
        while not all(os.path.exists(f"at.{step}.{other}") for other in range(ranks)):
            time.sleep(0.005)
        if shoal.should_stop():
            time.sleep(rank)  # the first to have saved must not cut the others short
            Path(f"saved.{rank}").write_text(str(step))
            shoal.requeue()
        time.sleep(0.02)
"""


@pytest.mark.parametrize(
    ("step", "ranks"), [("-K", 3), pytest.param("-K -r1 -N1 -n2", 2, marks=pytest.mark.long)]
)
def test_the_tasks_of_a_step_stop_at_one_call_and_the_job_runs_again(slurm, step, ranks):
    slurm.write("train.py", HEEDING)
    job = slurm.sbatch(f"#SBATCH -N2 -n3\n#SHOAL --grace 10m\nsrun {step} python train.py")
    wait_until((slurm.directory / "at.3.0").exists)
    slurm.client.requeue(job)
    status = slurm.wait(job)
    assert (status.state, status.requeues) == ("succeeded", 1), slurm.output(job)
    (saved_at,) = {slurm.read(f"saved.{rank}") for rank in range(ranks)}
    assert int(saved_at) >= 2


@pytest.mark.long
def test_a_batch_job_goes_on_after_its_time_limit(slurm):
    slurm.write("train.py", HEEDING)
    header = "#SBATCH -N2 -t1\n#SHOAL --on-time-limit requeue --grace 50s"
    job = slurm.sbatch(f"{header}\nsrun python train.py")
    assert (slurm.wait(job).state, slurm.wait(job).requeues) == ("succeeded", 1)
    assert slurm.read("saved.0") == slurm.read("saved.1") != ""
