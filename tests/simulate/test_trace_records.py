"""What sacct and SWF files mean: jobs in several records, GRES, and each site's own columns."""

from itertools import combinations

import pytest

from shoal.errors import InvalidArgument
from shoal.simulate.traces import read_trace


@pytest.fixture
def read(write):
    return lambda text: read_trace(write("trace", text))


def summary(trace):
    """Return each job's submit time from the first's, its duration and its workers."""
    return [(job.submit - trace.jobs[0].submit, job.duration, job.workers) for job in trace.jobs]


def skipped(trace):
    return {each.reason: each.count for each in trace.skipped.listed()}


def sacct(*rows, columns="JobID|User|State|Submit|End|ElapsedRaw|NNodes|NCPUS"):
    """Return a table of these rows, with @ standing for a day."""
    return "\n".join([columns, *rows]).replace("@", "2026-03-14T")


REQUEUED = [
    "7|ana|REQUEUED|@09:00:00|@09:10:00|500|1|1",
    "7|ana|NODE_FAIL|@09:10:00|@09:20:00|400|1|1",
    "7|ana|COMPLETED|@09:20:01|@09:40:00|900|1|1",
    "8|bo|COMPLETED|@09:05:00|@09:06:00|60|1|1",
]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("left_out", [(), ("State",), ("End",), ("State", "End", "User")])
def test_a_requeued_job_counts_once_from_its_first_submission(read, order, left_out):
    table = [line.split("|") for line in sacct(*REQUEUED[::order]).splitlines()]
    kept = [at for at, column in enumerate(table[0]) if column not in left_out]
    trace = read("\n".join("|".join(row[at] for at in kept) for row in table))
    assert summary(trace) == [(0, 900, 1), (300, 60, 1)]
    assert skipped(trace) == {"it is another record of a job that counts once": 2}


@pytest.mark.parametrize(
    ("state", "later"),
    [
        ("COMPLETED", "ana|COMPLETED|@11:00:00|@11:10:00"),
        ("PREEMPTED", "bo|COMPLETED|@09:10:00|@09:20:00"),
        ("NODE_FAIL", "ana|COMPLETED|2026-09-01T09:00:00|2026-09-01T09:10:00"),
    ],
)
def test_a_reused_id_is_another_job(read, state, later):
    trace = read(sacct(f"7|ana|{state}|@09:00:00|@09:10:00|500|1|1", f"7|{later}|60|1|1"))
    assert [job.duration for job in trace.jobs] == [500, 60]


def test_resizes_overlapping_exports_and_requeues_that_lead_nowhere(read):
    trace = read(
        sacct(
            "1|ana|RESIZING|@09:00:00|@09:10:00|600|4|4",
            "1|ana|COMPLETED|@09:10:00|@09:11:00|60|2|2",
            "2|ana|RUNNING|@09:01:00|Unknown|10|1|1",
            "2|ana|COMPLETED|@09:01:00|@09:02:00|50|1|1",
            "3|ana|REQUEUED|@09:02:00|@09:03:00|40|1|1",
            "3|ana|CANCELLED by 0|@09:03:00|@09:04:00|0|1|1",
            "4|ana|REQUEUED|@09:03:00|@09:04:00|30|1|1",
            "5|ana|DEADLINE|@09:03:00|@09:04:00|0|1|1",
        )
    )
    assert summary(trace) == [(0, 660, 4), (60, 50, 1), (120, 40, 1)]
    assert (skipped(trace)["it had not ended"], skipped(trace)["it never started"]) == (1, 1)


def test_array_elements_components_and_clusters_stay_apart(read):
    ids = ["a|5_1", "a|5_2", "a|6+0", "a|6+1", "a|6+1.0", "a|7", "b|7"]
    rows = (f"{each}|@09:00:00|60|1" for each in ids)
    trace = read(sacct(*rows, columns="Cluster|JobID|Submit|ElapsedRaw|NCPUS"))
    assert len(trace.jobs) == 6
    assert "heterogeneous" in " ".join(trace.assumptions)


def with_resources(read, column, text):
    columns = f"JobID|Submit|ElapsedRaw|NCPUS|NNodes|{column}"
    return read(sacct(f"1|@09:00:00|60|2|2|{text}", "2|@09:01:00|60|1|1|", columns=columns))


@pytest.mark.parametrize(
    ("column", "text", "per_node"),
    [
        ("ReqGRES", "gpu", 1),
        ("ReqGRES", "gpu:a100", 1),
        ("ReqGRES", "gpu:2080ti", 1),
        ("ReqGRES", "gpu:1080:3", 3),
        ("ReqGRES", "gres/gpu:1g.5gb=2", 2),
        ("ReqGRES", "gres:gpu:k80:1,gres:gpu:v100:2,lscratch:10G", 3),
        ("ReqGRES", "PER_JOB:gpu:4", 2),
        ("ReqGRES", "(null)", 0),
        ("AllocGRES", "7696487:2", 1),
        ("AllocGRES", "gpu:4(IDX:0,2-4)", 2),
        ("AllocGRES", "gpu:0", 0),
        ("AllocTRES", "cpu=2,gres/gpu:a100=2,gres/gpu:t4=2,gres/gpumem=9G", 2),
        ("AllocTRES", "cpu=2,gres/shard=6", 1),
        ("AllocTRES|ReqTRES", "cpu=2|cpu=2,gres/gpu=4", 2),
    ],
)
def test_every_spelling_of_gpus_is_read(read, column, text, per_node):
    first, _ = with_resources(read, column, text).jobs
    assert first.resources.gpus == per_node


def test_gres_that_is_not_understood_is_reported(read):
    for text in ("gpu:-2", "gpu:2K", "two gpus", "PER_SOCKET:gpu:1"):
        (reason,) = skipped(with_resources(read, "ReqGRES", text))
        assert "GRES" in reason.upper()
    assert "6515053" in with_resources(read, "AllocGRES", "6515053:2").assumptions[-1]


CELLS = {
    "JobID": "1",
    "Submit": "@09:00:00",
    "Start": "@09:01:00",
    "End": "@09:03:00",
    "Elapsed": "02:00",
    "AllocCPUS": "1",
    "AllocTRES": "cpu=1",
    "State": "COMPLETED",
}


def test_any_set_of_columns_is_read_or_its_gap_is_named(read):
    for columns in (each for size in (4, 5, 6) for each in combinations(CELLS, size)):
        has = set(columns)
        needs = {
            "submit": "Submit" in has,
            "elapsed|duration": "Elapsed" in has or has >= {"Start", "End"},
            "alloctres|duration": has & {"AllocCPUS", "AllocTRES"},
        }
        text = sacct("|".join(map(CELLS.get, columns)), columns="|".join(columns))
        if missing := [name for name, is_there in needs.items() if not is_there]:
            with pytest.raises(InvalidArgument, match=f"(?i)lacks [^.]*({missing[0]})"):
                read(text)
        else:
            assert summary(read(text)) == [(0, 120, 1)], columns


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("submit,workers\n0,1", "lacks duration"),
        ("job_id,duration,num_gpu\na,5,1", "lacks submit"),
        ("cpu_milli,creation_time,deletion_time\n1,2,3", "lacks scheduled_time"),
        ("JobID    Elapsed\n-------- --------\n1        00:00:05", "again with -P"),
    ],
)
def test_a_missing_column_is_named(read, text, words):
    with pytest.raises(InvalidArgument, match=words):
        read(text)


@pytest.mark.parametrize("end", ["", "|"], ids=["-P", "-p"])
def test_a_bar_in_a_jobs_name_shifts_no_cell(read, end):
    columns = f"JobID|Submit|JobName|ElapsedRaw|NCPUS{end}"
    assert summary(read(sacct(f"1|@09:00:00|a|5|60|2{end}", columns=columns))) == [(0, 60, 2)]


def test_time_spent_suspended_is_not_work(read):
    columns = "JobID|Eligible|Start|End|Suspended|NCPUS"
    trace = read(sacct("1|@09:00:00|@09:00:00|@09:10:00|00:04:00|1", columns=columns))
    assert summary(trace) == [(0, 360, 1)]


def test_an_swf_job_counts_once_and_only_if_it_started(read):
    lines = [  # job number, submit time, run time and status
        *[(1, 0, 60, 1), (1, 0, 20, 2), (1, -1, 40, 3)],
        *[(2, 5, 10, 2), (3, 6, 0, 5), (2, -1, 10, 2), (2, 9, 10, 4)],
        (4, 7, 15, 5),
    ]
    template = "{} {} 0 {} 2 -1 -1 2 -1 -1 {} 1 1 -1 1 -1 -1 -1"
    trace = read("\n".join(template.format(*line) for line in lines))
    assert summary(trace) == [(0, 60, 2), (5, 30, 2), (7, 15, 2)]
    assert skipped(trace) == {"it is a part of a job that counts once": 4, "it never started": 1}


@pytest.mark.parametrize("text", ["1=8,4=1,1001=2", "cpu=8 gres/gpu=2", "cpu=8,gres+", "2 GPUs"])
def test_tres_that_is_not_understood_is_reported(read, text):
    rows = "1|@09:00:00|60|8|cpu=8", f"2|@09:00:00|60|8|{text}"
    (reason,) = skipped(read(sacct(*rows, columns="JobID|Submit|ElapsedRaw|NCPUS|AllocTRES")))
    assert "alloctres" in reason
