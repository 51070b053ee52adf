"""What a step asks of its job, and what its tasks are told, without a cluster."""

import random
import shlex

import pytest

from shoal.compat.slurm.batch.details import Details
from shoal.compat.slurm.steps.allocation import Allocation
from shoal.compat.slurm.steps.launch import environment_of
from shoal.compat.slurm.steps.settings import Settings
from shoal.compat.slurm.steps.shares import shares_of
from shoal.compat.slurm.steps.streams import Lines
from shoal.compat.slurm.steps.tasks import tasks_of
from shoal.compat.slurm.submit import options
from shoal.compat.slurm.syntax import getopt
from shoal.errors import InvalidArgument
from shoal.records.batch import HeldNode, RunInfo
from shoal.records.jobs import WorkerId
from shoal.records.steps import Placement, Step
from shoal.resources import Resources

NODES = tuple(
    HeldNode(name, "127.0.0.1", Resources.of(4, 8 << 30, 2), ("2", "3")) for name in "abc"
)


def job(tasks=()):
    annotations = Details(tasks=tasks).to_annotations()
    run = RunInfo(job="7", name="x", user="u", queue="q", nodes=NODES, annotations=annotations)
    return Allocation.of(run)


def settings_of(line):
    """Parse a line such as `SLURM_NTASKS=4 -N1`, in a job of three nodes."""
    words = shlex.split(line)
    variables = dict(word.split("=", 1) for word in words if word[0].isupper() and "=" in word)
    argv = [word for word in words if word.partition("=")[0] not in variables]
    given = getopt.parse(argv, options.flags_of("srun")).given
    return Settings(given, {"SLURM_JOB_NUM_NODES": "3"} | variables)


def tasks(line):
    """Return a step's tasks by rank, if each share gets the last of its candidates."""
    settings = settings_of(line)
    placements = tuple(
        Placement(
            worker=WorkerId("7", share.workers[-1], 0),
            node="",
            tasks=share.tasks,
            resources=share.resources,
            gpus=tuple(range(share.resources.gpus)),
        )
        for share in shares_of(settings, job())
    )
    step = Step(job="7", number=5, name="", placements=placements, started_at=0)
    return sorted(tasks_of(step, settings, job()))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {0: 1, 1: 1, 2: 1}),
        ("-n7", {0: 3, 1: 2, 2: 2}),
        ("-n2", {0: 1, 1: 1}),
        ("-N2", {0: 1, 1: 1}),
        ("-N1-2 -n8", {0: 4, 1: 4}),
        ("SLURM_NTASKS=3 -N1", {0: 3}),
        ("SLURM_NTASKS=6 --ntasks-per-node=1", {0: 2, 1: 2, 2: 2}),
        ("--ntasks-per-node=2", {0: 2, 1: 2, 2: 2}),
        ("SLURM_NTASKS=3 SLURM_NTASKS_PER_NODE=1 -n6", {0: 2, 1: 2, 2: 2}),
        ("SLURM_NTASKS=3 SLURM_CPUS_PER_TASK=4 -n12", {0: 4, 1: 4, 2: 4}),
        ("-N1 -n1 -w c", {2: 1}),
        ("-w c,b", {1: 1, 2: 1}),
        ("-N2 -w c", {0: 1, 2: 1}),
        ("-x a", {1: 1, 2: 1}),
        ("-N1 -r1", {1: 1}),
        ("-N1 -n9 -O", {0: 9}),
        ("--ntasks-per-gpu=2", {0: 4, 1: 4, 2: 4}),
    ],
)
def test_tasks_on_each_node(line, expected):
    shares = shares_of(settings_of(line), job())
    assert {share.workers[0]: share.tasks for share in shares} == expected


def test_a_plain_step_has_the_layout_of_its_job():
    shares = shares_of(settings_of("SLURM_NTASKS=6"), job((4, 1, 1)))
    assert [share.tasks for share in shares] == [4, 1, 1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-n13", "More processors requested than permitted"),
        ("-n3 -c5", "More processors requested than permitted"),
        ("-n7 --gpus-per-task=1", "6 GPUs"),
        ("--cpus-per-gpu=3", "6 CPUs"),
        ("-N4", "Only allocated 3 nodes asked for 4"),
        ("-w z", "z is not one of the job's nodes"),
        ("-w a -x a", "both name"),
        ("-r3", "leave none"),
        ("--gres=gpu:3", "holds 2 there"),
        ("-G7", "holds 2 there"),
        ("--mem=9G", "Memory required by task is not available"),
        ("-n99999 -O", "at most 4096 tasks"),
        ("SLURM_NTASKS=many", "Invalid SLURM_NTASKS 'many'"),
        ("-m arbitrary", "block, cyclic or plane"),
        ("--gpu-bind=map_gpu:5", "beyond the step's 2"),
    ],
)
def test_a_step_that_could_never_run_is_refused(line, cause):
    with pytest.raises(InvalidArgument, match=cause):
        tasks(line)


@pytest.mark.parametrize(
    ("line", "cpus", "gpus"),
    [
        ("", 4, 2),
        ("--exact", 1, 2),
        ("--exclusive --gres=gpu:1", 1, 1),
        ("-c2 --gres=none", 2, 0),
        ("SLURM_EXACT=1 --whole", 4, 2),
        ("SLURM_CPUS_PER_TASK=2", 4, 2),
        ("SLURM_CPUS_PER_TASK=2 SLURM_GPUS_PER_TASK=1 --exact", 2, 1),
        ("-G1 --cpus-per-gpu=3", 3, 1),
    ],
)
def test_the_part_of_a_node_that_a_step_takes(line, cpus, gpus):
    (share,) = shares_of(settings_of(f"-n1 {line}"), job())
    assert (share.resources.cpus, share.resources.gpus) == (cpus, gpus)


@pytest.mark.parametrize(("line", "workers"), [("", (0, 1, 2)), ("-w b", (1,)), ("-x b", (0, 2))])
def test_a_small_step_may_go_to_any_node_that_it_allows(line, workers):
    assert shares_of(settings_of(f"-n1 -N1 {line}"), job())[0].workers == workers


@pytest.mark.parametrize(
    ("how", "nodes"), [("block", "0001122"), ("cyclic:block", "0120120"), ("plane=2", "0011220")]
)
def test_the_order_of_ranks(how, nodes):
    assert "".join(task.variables["SLURM_NODEID"] for task in tasks(f"-n7 -m {how}")) == nodes


@pytest.mark.parametrize(
    ("line", "seen"),
    [
        ("-n2", [(0, 1), (0, 1)]),
        ("-n2 SLURM_GPUS_PER_TASK=1", [(0,), (1,)]),
        ("-n2 SLURM_GPUS_PER_TASK=1 --gpu-bind=none", [(0, 1), (0, 1)]),
        ("-n4 SLURM_NTASKS_PER_GPU=2", [(0,), (0,), (1,), (1,)]),
        ("-n3 --gpu-bind=map_gpu:1*2,0", [(1,), (1,), (0,)]),
        ("-n2 --gpu-bind=verbose,mask_gpu:0x3,2", [(0, 1), (1,)]),
        ("-n2 --gpu-bind=single:1", [(0,), (1,)]),
    ],
)
def test_the_gpus_that_each_task_sees(line, seen):
    assert [task.gpus for task in tasks(f"-N1 {line}")] == seen


def test_export_passes_only_what_it_names_and_slurms_own():
    line = "A=1 B=2 PATH=/bin SLURM_GPUS_ON_NODE=2 -n1 --gres=none --export=A,C=3"
    variables = environment_of(tasks(line)[0], settings_of(line))
    assert {name: variables.get(name) for name in ("A", "B", "C", "PATH", "SLURM_STEP_ID")} == {
        "A": "1",
        "B": None,
        "C": "3",
        "PATH": "/bin",
        "SLURM_STEP_ID": "5",
    }
    assert "SLURM_GPUS_ON_NODE" not in variables


@pytest.mark.parametrize("holds_back", [True, False])
def test_labels_do_not_depend_on_how_output_is_cut(holds_back):
    text, rng = b"one\n\ntwo\rthree\n\xff last", random.Random(0)
    for _ in range(100):
        cuts = sorted(rng.choices(range(len(text)), k=4))
        lines = Lines(b"3: ", holds_back=holds_back)
        parts = [lines.add(text[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert b"".join(parts) + lines.end() == b"3: one\n3: \n3: two\rthree\n3: \xff last\n"
        assert not holds_back or all(part[-1:] in b"\r\n" for part in parts)
