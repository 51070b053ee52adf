"""Each check on the soak's record passes a sound record, and fails one with its fault."""

import os
import subprocess
from types import SimpleNamespace

import pytest

from shoal.records.jobs import Event, JobState
from soak import checks
from soak.journal import WITNESS, Entry, Journal
from soak.workload import Exec, Job


def status(id, name):
    plain = {"array": None, "index": None, "is_batch": False, "mode": "gang", "reason": ""}
    return SimpleNamespace(id=id, name=name, state=JobState.SUCCEEDED, max_workers=1, **plain)


def history(job, *types, reason="was lost with its node"):
    return [
        Event(seq=seq, time=0, type=type, job=job, worker=0, attempt=0, reason=reason)
        for seq, type in enumerate(types, 1)
    ]


def sound_record():
    first = Job("first", "gang", None, 0, id="1")
    lines = ["start 1 0 0 9", "result 1 0 0 9 5 abc", "end 1 0 0 9", "start 2 0 0 9", "end 2 0 0 9"]
    return checks.Record(
        jobs=[first, Job("second", "chain", None, 0, id="2", after=first)],
        execs=[Exec("1", b"sent", subprocess.CompletedProcess([], 0, b"sent"))],
        statuses={"1": status("1", "first"), "2": status("2", "second")},
        events={id: history(id, "worker_started", "worker_lost", "job_succeeded") for id in "12"},
        journal=[Entry.parse(line) for line in lines],
        digests={"gang": {"5": "abc"}},
    )


def noting(*lines):
    return lambda record: record.journal.extend(map(Entry.parse, lines))


def with_history(*types, **reason):
    return lambda record: record.events.update({"1": history("1", *types, **reason)})


def overlap_without_a_lost_node(record):
    noting("overlap 1 0 1 9 slot-1-0 1 0 0")(record)
    with_history("worker_lost", "job_succeeded", reason="lost its supervisor")(record)


def ending_as(state):
    def end(record):
        record.statuses["2"].state = JobState(state)
        record.events["2"] = history("2", f"job_{state}")

    return end


FAULTS = [
    ("lost_jobs", lambda r: (r.statuses.pop("2"), r.events.pop("2"))),
    ("lost_jobs", lambda r: setattr(r.statuses["2"], "name", "another's")),
    ("lost_jobs", lambda r: r.statuses.update({"3": status("3", "second")})),
    ("lost_jobs", lambda r: setattr(r.jobs[1], "refusal", "disk is full. Nothing was changed")),
    ("lost_jobs", lambda r: setattr(r.jobs[1], "refusal", "cannot reach the controller")),
    ("double_runs", noting("start 1 0 0 10")),
    ("double_runs", noting("task 1 0 0 10 3 0", "task 1 1 0 11 3 0")),
    ("double_runs", noting("overlap 1 0 2 9 slot-1-0 1 0 1")),
    ("double_runs", overlap_without_a_lost_node),
    ("changed_digests", noting("result 1 1 0 9 5 abd")),
    ("changed_digests", noting("result 1 1 0 9 4 abc")),
    ("changed_digests", lambda r: r.journal.pop(1)),
    ("wrong_outcomes", ending_as("failed")),
    ("wrong_outcomes", ending_as("cancelled")),
    ("wrong_outcomes", lambda r: r.journal.pop()),
    ("wrong_order", lambda r: r.journal.reverse()),
    ("wrong_order", noting("told 1 0 0 9 2000 4", "told 1 1 0 9 2000 5")),
    ("broken_histories", lambda r: r.events["1"].insert(0, *history("1", "job_submitted"))),
    ("broken_histories", with_history("job_failed")),
    ("broken_histories", with_history("worker_started", "job_succeeded")),
    ("broken_histories", with_history("worker_lost", "worker_failed", "job_succeeded")),
    ("wrong_execs", lambda r: setattr(r.execs[0].outcome, "stdout", b"se")),
    ("wrong_execs", lambda r: setattr(r.execs[0], "outcome", KeyError())),
]


def test_a_sound_record_passes_also_with_an_overlap_on_a_lost_node():
    noting("overlap 1 0 1 9 slot-1-0 1 0 0")(record := sound_record())
    assert checks.violations(record) == []


@pytest.mark.parametrize(("check", "spoil"), FAULTS)
def test_a_fault_fails_its_check_and_no_other(check, spoil):
    spoil(record := sound_record())
    assert {line.partition(":")[0] for line in checks.violations(record)} == {check}


def test_every_check_is_shown_to_fail():
    assert {check for check, _ in FAULTS} == {check.__name__ for check in checks.CHECKS}


def test_a_worker_sees_any_process_of_another_that_has_its_slot_or_its_gpu(tmp_path):
    journal = Journal(tmp_path)

    def begin(job, attempt, gpu, then="", **streams):
        worker = {"SHOAL_JOB_ID": job, "SHOAL_WORKER": "0", "SHOAL_RESTARTS": attempt}
        env = os.environ | worker | {"SOAK": str(tmp_path), "CUDA_VISIBLE_DEVICES": gpu}
        process = subprocess.Popen(
            ["sh", "-c", f'. "$0"; begin; {then}', WITNESS], env=env, **streams
        )
        process.wait()
        return process, [entry.details for entry in journal.read() if entry.what == "overlap"]

    assert begin("1", "0", "a")[1] == []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    parent, overlaps = begin("1", "1", "a", "exec 3<&0; cat <&3 &", **pipes)
    with parent:  # its child lives until the pipe closes
        assert overlaps == []
        assert begin("1", "2", "b")[1] == [("slot-1-0", "1", "0", "1")]
        assert begin("2", "0", "a")[1] == [("a", "1", "0", "1")]
        assert begin("3", "0", "b")[1] == []
