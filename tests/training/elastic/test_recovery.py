"""Workers die at every point of `iterate`, and the result is bitwise identical all the same."""

import os
import signal
import sys
from collections import Counter

import pytest
from support.cli import shoal_run, shoal_running, wait_until
from support.trainer import read_journal
from support.training import command, digests, fired, leaders, undisturbed

from shoal.training.checkpoint.file_format import saved_iterations

TCP = {"SHOAL_TRANSPORT": "tcp"}
CHUNKED = {"options": {"chunk_bytes": 512}}


def survive(directory, workers, faults, env=None, flags=(), **settings):
    """Run a job with these faults, and assert that it gives the result of a fault-free run."""
    settings["faults"] = faults
    run = shoal_run("-n", workers, *flags, "--", *command(settings), cwd=directory, env=env)
    assert run.code == 0, run
    assert fired(directory) == list(range(len(faults)))
    assert digests(directory) == undisturbed(settings)
    for call in digests(directory):
        assert len({result["worker"] for result in leaders(directory, call)}) == 1
    return run


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param({"at": "start", "worker": 1}, id="at start-up"),
        pytest.param({"at": "load", "partition": 4}, id="in load"),
        pytest.param({"at": "map", "partition": 7, "iteration": 0}, id="in the first map"),
        pytest.param({"at": "map", "partition": 4, "iteration": 5}, id="in map"),
        pytest.param({"at": "map", "partition": 1, "iteration": 5}, id="the leader in map"),
        pytest.param({"at": "update", "iteration": 5}, id="in update"),
        pytest.param({"at": "map", "partition": 7, "iteration": 11}, id="in the last map"),
        pytest.param({"at": "update", "iteration": 11}, id="in the last update"),
        pytest.param({"at": "map", "worker": 1, "iteration": 5, "do": "exit 0"}, id="by exit 0"),
        pytest.param(
            {"at": "map", "worker": 1, "iteration": 5, "do": "fork and kill"},
            id="leaving a child that holds its sockets",
        ),
    ],
)
def test_one_death_repeats_at_most_one_iteration(tmp_path, fault):
    run = survive(tmp_path, "2:3", [fault])
    assert run.count("worker_failed") == 1
    assert run.count("worker_stopped") == 0
    assert len(read_journal(tmp_path, "update")) <= 12 + 1


@pytest.mark.parametrize("env", [{}, TCP], ids=["shared memory", "tcp"])
@pytest.mark.parametrize(
    "fault",
    [
        pytest.param({"at": "reduce", "worker": 2, "iteration": 5}, id="a sender mid-reduce"),
        pytest.param({"at": "reduce", "worker": 0, "iteration": 5}, id="the leader mid-reduce"),
        pytest.param({"at": "broadcast", "worker": 0, "iteration": 5}, id="leader mid-broadcast"),
        pytest.param({"at": "broadcast", "worker": 1, "iteration": 5}, id="other mid-broadcast"),
        pytest.param({"at": "broadcast", "worker": 0, "iteration": 11}, id="the last broadcast"),
    ],
)
def test_a_death_in_the_middle_of_a_transfer(tmp_path, fault, env):
    survive(tmp_path, "2:3", [fault], env, **CHUNKED)
    assert len(read_journal(tmp_path, "update")) <= 12 + 1


def test_survivors_keep_what_they_loaded_and_mapped(tmp_path):
    survive(tmp_path, "3:3", [{"at": "map", "partition": 7, "iteration": 5}])
    maps = Counter((e["partition"], e["iteration"]) for e in read_journal(tmp_path, "map"))
    loads = Counter(entry["partition"] for entry in read_journal(tmp_path, "load"))
    assert {key for key, count in maps.items() if count > 1} == {(6, 5), (7, 5)}
    assert {partition for partition, count in loads.items() if count > 1} == {6, 7}


def test_a_reducer_that_changes_its_operands_is_repeated_safely(tmp_path):
    survive(tmp_path, "2:4", [{"at": "update", "iteration": 3}], reducer=True)


@pytest.mark.parametrize(
    "second",
    [
        pytest.param({"at": "load", "worker": 2}, id="loading the orphans"),
        pytest.param({"at": "message", "worker": 0}, id="in the state sync"),
        pytest.param({"at": "start", "worker": 1, "attempt": 1}, id="the replacement"),
    ],
)
def test_a_death_during_a_recovery(tmp_path, second):
    first = {"at": "map", "worker": 1, "iteration": 4}
    survive(tmp_path, "2:3", [first, second | {"after": 0}])


def test_a_joiner_dies_while_it_is_handed_the_state(tmp_path):
    first = {"at": "map", "worker": 1, "iteration": 4}
    survive(tmp_path, "2:2", [first, {"at": "broadcast", "worker": 1, "attempt": 1}])


def together(*workers):
    return [{"at": "map", "worker": w, "iteration": 6, "do": "kill together"} for w in workers]


def test_two_at_once_with_the_leader_among_them(tmp_path):
    assert survive(tmp_path, "2:4", together(0, 2)).count("worker_failed") == 2
    assert len(read_journal(tmp_path, "update")) == 12


def test_all_at_once_without_a_checkpoint_start_again(tmp_path):
    assert survive(tmp_path, "2:3", together(0, 1, 2)).count("worker_failed") == 3


@pytest.mark.parametrize("workers", ["3:3", "3"], ids=["elastic", "gang"])
def test_all_at_once_resume_from_the_last_checkpoint(tmp_path, workers):
    pause = {"at": "update", "iteration": 5, "do": "pause"}
    settings = {"faults": [pause], "options": {"checkpoint_every": 0}}
    arguments = ["-n", workers, "--max-restarts", 1, "--", *command(settings)]
    with shoal_running(*arguments, cwd=tmp_path, env={"TMPDIR": tmp_path}) as run:
        wait_until(lambda: fired(tmp_path))
        wait_until(lambda: saved_with_controller(tmp_path) == 5)
        pids = [event["pid"] for event in run.of_type("worker_started")]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                os.kill(pid, number)
        assert run.wait().code == 0, run
    assert digests(tmp_path) == undisturbed(settings)
    updates = [entry["iteration"] for entry in read_journal(tmp_path, "update")]
    assert updates == [*range(6), *range(5, 12)]
    assert run.stderr.count("restarts every worker from the last checkpoint") == (workers == "3")


def saved_with_controller(directory):
    return max(
        map(saved_iterations, directory.glob("shoal-*/saves/*/state-0.safetensors")), default=0
    )


def test_the_leader_dies_after_the_call_and_its_replacement_recomputes_nothing(tmp_path):
    run = survive(tmp_path, "2:3", [{"at": "after", "leader": True}])
    assert [result["attempt"] for result in leaders(tmp_path)] == [1]
    assert len(read_journal(tmp_path, "update")) == 12
    assert all(entry["attempt"] == 0 for entry in read_journal(tmp_path, "load"))
    assert run.events[-1]["type"] == "job_succeeded"


def test_a_leader_that_keeps_failing_after_the_call_fails_the_job(tmp_path):
    faults = [{"at": "after", "leader": True, "attempt": attempt} for attempt in (0, 1)]
    run = shoal_run("-n", "2:2", "--max-restarts", 1, *command({"faults": faults}), cwd=tmp_path)
    assert fired(tmp_path) == [0, 1]
    assert run.code != 0
    assert run.events[-1]["type"] == "job_failed"


def test_done_survives_the_leader_that_said_it(tmp_path):
    fault = {"at": "broadcast", "worker": 0, "iteration": 6}
    survive(tmp_path, "2:3", [fault], done_at=7, options={"iterations": None})
    assert {result["rounds"] for result in read_journal(tmp_path, "result")} == {7}


def test_a_joiner_is_handed_the_calls_that_are_over(tmp_path):
    survive(tmp_path, "3:3", [{"at": "map", "worker": 0, "call": 2, "iteration": 3}], calls=3)
    assert {e["call"] for e in read_journal(tmp_path, "load") if e["attempt"]} == {2}
    assert len(read_journal(tmp_path, "update")) == 3 * 12


def test_the_others_work_while_a_joiner_loads_and_then_admit_it(tmp_path):
    faults = [
        {"at": "map", "worker": 2, "iteration": 1},
        {"at": "load", "worker": 2, "attempt": 1, "do": "pause"},
    ]
    settings = {"faults": faults, "slow_until": "never", "options": {"iterations": None}}

    def iterations():
        return len(read_journal(tmp_path, "update"))

    with shoal_running("-n", "2:3", "--", *command(settings), cwd=tmp_path) as run:
        wait_until(lambda: fired(tmp_path) == [0, 1])
        before = iterations()
        wait_until(lambda: iterations() > before + 5)
        (tmp_path / "resume-1").touch()
        wait_until(lambda: any(entry["attempt"] for entry in read_journal(tmp_path, "map")))
        (tmp_path / "enough").touch()
        assert run.wait().code == 0, run
    assert leaders(tmp_path)[0]["rounds"] == iterations()
    assert digests(tmp_path) == undisturbed({"options": {"iterations": iterations()}})


def test_two_scripts_in_one_worker_do_not_take_each_others_results(tmp_path):
    (tmp_path / "add.py").write_text(
        "import sys, numpy, shoal\n"
        "r = shoal.iterate(0, partitions=2, load=int, map=lambda s, d: int(sys.argv[1]),\n"
        "                  update=lambda s, t: s + t, iterations=3)\n"
        "print('total', r.state, shoal.world().allreduce(numpy.ones(1))[0])\n"
    )
    line = f"{sys.executable} add.py 1 && {sys.executable} add.py 10"
    run = shoal_run("-n", 2, "--", "sh", "-c", line, cwd=tmp_path)
    assert run.code == 0, run
    assert sorted(run.stdout.splitlines()) == [
        f"[{worker}] total {total} 2.0" for worker in (0, 1) for total in (6, 60)
    ]
