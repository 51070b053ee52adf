"""Tests of reading each trace format, both clean and as editors and spreadsheets save it."""

import gzip

import pytest
from msgspec.structs import replace

from shoal.errors import InvalidArgument
from shoal.records.jobs import Mode
from shoal.resources import Resources
from shoal.simulate.traces import TraceJob, read_nodes, read_trace

ON_TWO_NODES = {"nodes": 2, "may_pack": True}
GIB = 1 << 30
OWN = """\
submit,duration,workers,cpus,memory,user,queue
2026-03-14 09:00:00,90.5,2,0.5,1.5GiB,ana,prod
2026-03-14 09:10:00,3600,1,4,512MiB,bo,research
"""
SACCT = """\
JobID|JobName|User|Account|State|Submit|Start|End|Elapsed|Timelimit|AllocTRES
7|a "b|ana|ml|COMPLETED|2026-03-14T09:00:00|2026-03-14T09:05:00|2026-03-15T10:05:00|1-01:00:00|2-00:00:00|billing=16,cpu=16,gres/gpu=4,mem=64G,node=2
7.batch|batch||ml|COMPLETED|2026-03-14T09:05:00|2026-03-14T09:05:00|2026-03-15T10:05:00|1-01:00:00||cpu=8,node=1
7.0|step||ml|COMPLETED|2026-03-14T09:05:00|2026-03-14T09:05:00|2026-03-15T10:05:00|1-01:00:00||cpu=8,node=1
8_3|x|bo|ops|CANCELLED by 5|2026-03-14T09:01:00|2026-03-14T09:01:00|2026-03-14T09:11:30|10:30|UNLIMITED|cpu=1,mem=500M,node=1
8_[4-9%2]|x|bo|ops|PENDING|2026-03-14T09:01:00|Unknown|Unknown|00:00:00|Partition_Limit|
9|x|bo|ops|CANCELLED by 5|2026-03-14T09:02:00|None|2026-03-14T09:03:00|00:00:00|10:00|
10|x|bo|ops|RUNNING|2026-03-14T09:02:00|2026-03-14T09:03:00|Unknown|00:04:00|10:00|cpu=1,node=1
"""  # noqa: E501
SWF = """\
; Version: 2.2
1 100 5 60 4 1.5 -1 8 120 2048 1 17 1 -1 2 -1 -1 -1
2 110 5 -1 4 -1 -1 4 120 -1 5 17 1 -1 -1 -1 -1 -1
3 120 5 30 -1 -1 -1 2 -1 -1 1 -1 1 -1 -1 -1 -1 -1
"""
PODS = """\
name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,qos,pod_phase,creation_time,deletion_time,scheduled_time
p0,1500,2048,1,460,,LS,Running,10,100,40
p1,1000,0,0,0,,BE,Pending,20,90,
"""


@pytest.fixture
def read(write):
    return lambda text: read_trace(write("trace", text))


def jobs_of(trace):
    return [replace(job, submit=job.submit - trace.jobs[0].submit, line=0) for job in trace.jobs]


def skipped(trace):
    return {each.reason: (each.count, each.first_line) for each in trace.skipped.listed()}


def job(submit, duration, workers, resources, **more):
    return TraceJob(submit=submit, duration=duration, workers=workers, resources=resources, **more)


def test_shoals_own(read):
    assert jobs_of(read(OWN)) == [
        job(0, 90.5, 2, Resources(500, 3 * GIB // 2), user="ana", queues=("prod",)),
        job(600, 3600, 1, Resources(4000, GIB // 2), user="bo", queues=("research",)),
    ]
    (elastic,) = read("submit,duration,workers,min_workers,time_limit\n0,1h,8,2,2h").jobs
    assert (elastic.mode, elastic.min_workers) == (Mode.ELASTIC, 2)
    assert (elastic.duration, elastic.time_limit) == (3600, 7200)


def test_sacct(read):
    trace = read(SACCT)
    big = Resources(8000, 32 * GIB, 2)
    assert jobs_of(trace) == [
        job(0, 25 * 3600, 2, big, user="ana", queues=("ml",), time_limit=48 * 3600, **ON_TWO_NODES),
        job(60, 630, 1, Resources(1000, 500 << 20), user="bo", queues=("ops",)),
    ]
    assert skipped(trace) == {
        "it is a step of a job, and the job has its own row": (2, 3),
        "it had not ended": (2, 6),
        "it never started": (1, 7),
    }


def test_sacct_with_other_columns_and_a_trailing_bar(read):
    trace = read("""
        JobID|Partition|UID|Submit|ElapsedRaw|NNodes|Ncpus|ReqMem|
        1|gpu|1001|2026-03-14T09:00:00+0100|50|2|8|1Gc|
        2|cpu|1002|2026-03-14T09:00:00+0000|70|1|2K|4Gn|
    """)
    assert jobs_of(trace) == [
        job(0, 50, 2, Resources(4000, 4 * GIB), user="1001", queues=("gpu",), **ON_TWO_NODES),
        job(3600, 70, 1, Resources(2_048_000, 4 * GIB), user="1002", queues=("cpu",)),
    ]


def test_sacct_of_an_older_slurm(read):
    trace = read("""
        JobID|Submit|Elapsed|TimelimitRaw|AllocCPUS|AllocNodes|AllocGRES|ReqGRES
        1|2026-03-14T09:00:00|00:50|2|8|2|gpu:v100:4|gpu:2
        2|2026-03-14T09:00:00|00:50|2|8|2||PER_NODE:gpu:2
    """)
    assert (
        jobs_of(trace) == [job(0, 50, 2, Resources(4000, 0, 2), time_limit=120, **ON_TWO_NODES)] * 2
    )


def test_swf(read):
    trace = read(SWF)
    assert jobs_of(trace) == [
        job(0, 60, 4, Resources(1000, 2 << 20), user="17", queues=("2",), time_limit=120),
        job(20, 30, 2, Resources(1000)),
    ]
    assert skipped(trace) == {"it never started": (1, 3)}


def test_the_published_gpu_traces(read, write):
    itp = read("job_id,submission_time,duration,num_gpu\nf6,50,600,8")
    assert jobs_of(itp) == [job(0, 600, 8, Resources(1, 0, 1))]
    pods = read(PODS)
    assert jobs_of(pods) == [job(0, 60, 1, Resources(1500, 2 * GIB, 1), queues=("LS",))]
    assert skipped(pods) == {"it never started": (1, 3)}
    (node,) = read_nodes(write("nodes", "sn,cpu_milli,memory_mib,gpu,model\nn,32000,1024,2,T4"))
    assert node.resources == Resources(32000, GIB, 2)


def with_semicolons(text):
    return text.replace(",", ";").replace(".", ",")


SAVED = {
    "a byte order mark": lambda text: "\ufeff" + text,
    "Windows line ends": lambda text: text.replace("\n", "\r\n"),
    "a title": lambda text: "Jobs of March, by submission\n\n" + text,
    "empty rows": lambda text: text.replace("\n", "\n\n"),
    "capitals": lambda text: text.replace(top := text.partition("\n")[0], top.upper()),
    "no last newline": str.rstrip,
}
SAVED_CSV = {
    "semicolons and decimal commas": with_semicolons,
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", " , "),
    "quotes": lambda text: "".join(f'"{row}"\n'.replace(",", '","') for row in text.splitlines()),
    "rows of commas": lambda text: text + ",,,,,,\n",
    "day first": lambda text: text.replace("2026-03-14", "14/03/2026"),
    "month first": lambda text: text.replace("2026-03-14", "3/14/2026"),
    "a month's name": lambda text: text.replace("2026-03-14", "14 Mar 2026"),
    "durations": lambda text: text.replace("3600", "01:00:00").replace("90.5", "1m30.5s"),
    "full-width digits": lambda text: text.replace("90", "\uff19\uff10"),
    "a zone": lambda text: text.replace("09:00:00", "09:00 UTC").replace("09:10:00", "11:10 +0200"),
    "offsets": lambda text: text.replace("2026-03-14 09:00:00", "1h").replace(
        "2026-03-14 09:10:00", "70 min"
    ),
    "other names": lambda text: text.replace("cpus,memory,user", "Cores,RAM,Owner"),
    "any order": lambda text: "\n".join([(rows := text.splitlines())[0], *rows[:0:-1]]),
}


@pytest.mark.parametrize("clean", [OWN, SACCT, SWF, PODS], ids=["own", "sacct", "SWF", "pods"])
@pytest.mark.parametrize("way", SAVED)
def test_any_trace_as_people_save_it_means_the_same(read, clean, way):
    assert jobs_of(read(SAVED[way](clean))) == jobs_of(read(clean))


@pytest.mark.parametrize("way", SAVED_CSV)
def test_a_csv_as_people_save_it_means_the_same(read, way):
    assert SAVED_CSV[way](OWN) != OWN
    assert jobs_of(read(SAVED_CSV[way](OWN))) == jobs_of(read(OWN))


def test_a_row_of_totals_is_no_job_and_no_node(read, write):
    trace = read("job_id,submission_time,duration,num_gpu\na,1,6,8\nb,2,6,8\nTotal,3,12,16")
    assert (len(trace.jobs), skipped(trace)) == (2, {"it is a row of totals": (1, 4)})
    assert len(read_nodes(write("nodes", "sn,cpu_milli,memory_mib,gpu\nn,1,1,0\nTOTAL,1,1,0"))) == 1


def test_a_trace_may_be_gzipped(read, tmp_path):
    (tmp_path / "log.swf.gz").write_bytes(gzip.compress(SWF.encode()))
    assert read_trace(tmp_path / "log.swf.gz").jobs == read(SWF).jobs


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("0,,1", "it has no duration"),
        ("0,-5,1", "is negative"),
        ("0,nan,1", "is not a"),
        ("0,5,1.5", "is not a whole number"),
        ("0,5,1,extra", "more cells than the header"),
        ("# 0,5,1", "like a comment"),
        ("soon,5,1", "is not a time"),
    ],
)
def test_a_row_that_makes_no_sense_is_skipped_and_counted(read, row, reason):
    trace = read(f"submit,duration,workers\n0,5,1\n{row}\n{row}")
    ((found, place),) = skipped(trace).items()
    assert reason in found
    assert (len(trace.jobs), place) == (1, (2, 3))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no trace that shoal knows"),
        ("submit,duration\n", "no job to replay"),
        ("submit,duration\n0,", "Line 2 is skipped: it has no duration"),
        ("submit,duration\n01/02/2026 09:00,5", "line 2: .* day or its month first"),
        ("submit,duration\n14/03/26 09:00,5", "lacks a full year"),
        ("submit,duration\n0,1:30", "hours or minutes"),
        ('submit,duration\n0,"1,500"', "could be 1500 or a fraction"),
        ("submit;duration\n0;1.500", "could be 1500 or a fraction"),
        ("submit,duration\n46095.375,5\n46096,5", "a spreadsheet's count of days"),
        ("submit,duration,memory\n0,5,512", "needs a unit"),
        ("submit,duration\n2026-03-14 10:00 EST,5", "unclear zone"),
        ("submit,duration\n2026-03-14 10:00 UTC+2,5", "unclear zone"),
        ("submit,duration\n1767225600000,5", "too large to be seconds"),
        ("submit,duration\n20260131,5\n20260201,5", "a date without its dashes"),
        ("submit,duration,tasks\n0,5,4", "tasks would not be used|Did you mean"),
        ("submit,duration,gpu_count\n0,5,4", "gpucount would not be used"),
        ("submit,duration,num_gpu,workers\n0,5,4,2", "numgpu would not be used"),
        ("submit,duration,wrokers\n0,5,4", "Did you mean workers"),
        ("submit,duration,runtime\n0,5,4", "two columns give the duration"),
        ("submit,duration\n0,5\n2026-03-14,5", "one of the two throughout"),
        ('submit,duration\n0,"5\n1,5', "Check its quotes"),
        ("submit,duration,version\n0,5,2", "Upgrade"),
        ("JobID|JobName|Partition|Account|AllocCPUS|State|ExitCode", "lacks Submit and Elapsed"),
        ("sn,cpu_milli,memory_mib,gpu\nn,1,1,0", "Give it as --nodes"),
        pytest.param("x" * 200_000, "over 100,000 characters", id="an endless line"),
    ],
)
def test_what_is_ambiguous_or_no_trace_is_refused_with_its_cause(read, text, words):
    with pytest.raises(InvalidArgument, match=words):
        read(text)


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "wide").write_text(OWN, encoding="utf-16")
    for name, words in [("wide", "Save it as UTF-8"), ("absent", "Check the path")]:
        with pytest.raises(InvalidArgument, match=f"{name}: .*{words}"):
            read_trace(tmp_path / name)
