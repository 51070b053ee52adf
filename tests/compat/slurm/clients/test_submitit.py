"""submitit, and Hydra's launcher on top of it."""

import json

import pytest

PACKAGES = ["submitit"]


def use(slurm, name):
    return json.loads(slurm.ok("python", "with_submitit.py", name, timeout=150))


def runs(slurm, job):
    """Return the state in which each run of a job ended."""
    return slurm.ok("sacct", "-DXnP", "-o", "State", "-j", job).split()


def test_an_array_returns_results_logs_and_errors(slurm):
    found = use(slurm, "array")
    array = found["ids"][0].partition("_")[0]
    assert found["ids"] == [f"{array}_{index}" for index in range(3)]
    assert found["states"] == ["COMPLETED", "COMPLETED", "FAILED"]
    assert found["results"] == [[4, f"{array}_0"], [9, f"{array}_1"]]
    assert "squaring 3" in found["stdout"]
    assert "unsupported operand" in found["error"]


def test_several_tasks_on_two_nodes(slurm):
    found = use(slurm, "two_nodes")
    assert found["state"] == "COMPLETED"
    tasks = found["results"]
    assert [task["ranks"] for task in tasks] == [[0, 0, 0], [1, 0, 1], [2, 1, 0], [3, 1, 1]]
    assert [task["sizes"] for task in tasks] == [[4, 2, 2]] * 4
    gpus = [set(task["gpus"].split(",")) for task in tasks]
    assert gpus[0] == gpus[1]
    assert gpus[2] == gpus[3]
    assert len(gpus[0] | gpus[2]) == 4
    for rank, log in enumerate(found["stdout"]):
        assert [line for line in log.splitlines() if "I am" in line] == [f"I am task {rank}"]


@pytest.mark.long
def test_the_tasks_form_a_process_group(slurm):
    assert use(slurm, "distributed") == [3, 3]


@pytest.mark.long
def test_a_job_checkpoints_and_requeues_at_its_limit(slurm):
    found = use(slurm, "time_limit")
    assert found["state"] == "COMPLETED"
    [(count, restarts)] = found["results"]
    assert count > 0
    assert restarts == "1"
    assert found["stdout"].index("started") < found["stdout"].index("resumed")
    assert "this job is timed-out" in found["stdout"] + slurm.read(
        f"logs/{found['id']}/{found['id']}_0_log.err"
    )
    assert runs(slurm, found["id"]) == ["REQUEUED", "COMPLETED"]


@pytest.mark.long
def test_a_job_requeues_although_its_other_task_ignores_sigterm(slurm):
    found = use(slurm, "preempted")
    assert found["state"] == "COMPLETED"
    assert [restarts for _, restarts in found["results"]] == ["1", "1"]


@pytest.mark.long
def test_one_element_of_an_array_requeues(slurm):
    counter, square = use(slurm, "requeued_element")
    assert counter["results"][0][1] == "1"
    assert runs(slurm, counter["id"]) == ["REQUEUED", "COMPLETED"]
    assert runs(slurm, square["id"]) == ["COMPLETED"]


@pytest.mark.long
def test_a_waiting_job_is_cancelled(slurm):
    before, after = use(slurm, "cancelled")
    assert before == "PENDING"
    assert after.startswith("CANCELLED")


@pytest.mark.long
def test_a_limit_shorter_than_the_signals_lead_does_not_stop_a_quick_job(slurm):
    found = use(slurm, "short_limit")
    assert found["results"] == [None]
    assert runs(slurm, found["id"]) == ["COMPLETED"]


@pytest.mark.long
def test_a_hydra_sweep(slurm):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.gpus_per_node=1"]
    sweep = ["hydra.sweep.dir=sweep", "+rate=1,2", "+depth=10,20"]
    slurm.ok("python", "with_hydra.py", "--multirun", *launcher, *sweep, timeout=150)
    found = [json.loads(slurm.read(f"sweep/{number}/result.json")) for number in range(4)]
    assert [trial["sum"] for trial in found] == [11, 21, 12, 22]
    assert [trial["index"] for trial in found] == ["0", "1", "2", "3"]
    [array] = {trial["array"] for trial in found}
    slurm.wait(array)
    assert runs(slurm, array) == ["COMPLETED"] * 4
