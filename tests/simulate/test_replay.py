"""Tests of `shoal simulate` on small traces whose results were worked out by hand."""

import random
import re
from pathlib import Path

import pytest
from pytest import approx  # noqa: PT013

from shoal.errors import InvalidArgument

FOUR_CPUS = "[nodes.n]\ncpus = 4\n"
HALVES = FOUR_CPUS + "[queues.a]\n[queues.b]\n"
FIXED = FOUR_CPUS + "[queues.a]\nmax_capacity = 50\n[queues.b]\nmax_capacity = 50\n"
# Queue a fills the cluster, and after 30 s queue b wants its half for 20 s.
BORROWING = """
    submit,duration,workers,queue
    0,100,2,a
    0,100,2,a
    30,20,2,b
"""


def test_waits_in_one_queue(simulate):
    """Waits follow from backfill: the second job reserves the one idle CPU.

    The third job ends in time to use that CPU, and the fourth does not. The four run from 0 to 100,
    from 100 to 150, from 20 to 50, and from 100 to 140.
    """
    trace = """
        submit,duration,workers,time_limit
        1000,100,3,100
        1010,50,2,
        1020,30,1,30
        1030,40,1,
    """
    found = simulate(trace, FOUR_CPUS)
    assert (found["jobs"], found["completed"], found["span_s"]) == (4, 4, 150)
    assert found["mean_wait_s"] == (0 + 90 + 0 + 70) / 4
    assert (found["median_wait_s"], found["max_wait_s"]) == (0, 90)
    assert found["mean_completion_s"] == (100 + 140 + 30 + 110) / 4
    assert found["utilization"] == approx((300 + 100 + 30 + 40) / (4 * 150))
    assert (found["preemptions"], found["lost_work_s"]) == (0, 0)


def test_a_gang_waits_for_its_nodes(simulate):
    """The first job fills one of two nodes, so the second waits although its workers would fit."""
    trace, config = "submit,duration,workers,nodes\n0,100,4,1\n10,5,,2\n", FOUR_CPUS + "count = 2"
    assert simulate(trace, config)["max_wait_s"] == 90
    assert simulate(trace, config, "--mode", "independent")["max_wait_s"] == 0
    (refused,) = simulate(trace, FOUR_CPUS)["not_completed"]
    assert "room for 1 on only 1 node" in refused["reason"]


def test_an_array_runs_within_its_limit_once_it_is_released(simulate):
    """The elements start at 30, 30, 40, 40 and 50. While they are held they block nobody."""
    trace = "submit,duration,workers,array,hold\n0,10,1,0-4%2,30\n1,20,4,,\n2,5,1,4-2,\n"
    found = simulate(trace, FOUR_CPUS)
    assert (found["jobs"], found["completed"], found["skipped"], found["span_s"]) == (6, 6, 1, 60)
    assert found["mean_wait_s"] == approx((30 + 30 + 40 + 40 + 50 + 0) / 6)


def test_a_slurm_job_keeps_its_nodes_if_the_config_has_as_many(simulate):
    trace = """
        JobID|Submit|Elapsed|AllocTRES
        1|2026-01-01T00:00:00|00:01:40|cpu=4,node=1
        2|2026-01-01T00:00:10|00:00:05|cpu=2,node=2
    """
    assert simulate(trace, FOUR_CPUS + "count = 2")["max_wait_s"] == 90
    assert simulate(trace, "[nodes.n]\ncpus = 8")["completed"] == 2
    assert "For 1 job the config has too few" in simulate(trace, FOUR_CPUS, as_json=False)


@pytest.mark.parametrize(
    ("config", "flags", "wait", "span", "preemptions", "lost"),
    [
        pytest.param(FIXED, [], 100 / 3, 200, 0, 0, id="fixed shares leave resources idle"),
        pytest.param(HALVES, [], 0, 150, 1, 30, id="a killed gang begins again"),
        pytest.param(
            HALVES, ["--checkpoint-every", "25s"], 0, 125, 1, 5, id="or at its last checkpoint"
        ),
        pytest.param(HALVES, ["--restart-cost", 7], 0, 157, 1, 30, id="a restart takes time"),
        pytest.param(HALVES, ["--mode", "independent"], 0, 150, 1, 30, id="so do single workers"),
        pytest.param(HALVES, ["--mode", "elastic"], 0, 110, 2, 0, id="elastic jobs only slow down"),
    ],
)
def test_what_an_owner_costs_a_borrower(simulate, config, flags, wait, span, preemptions, lost):
    found = simulate(BORROWING, config, *flags)
    assert found["completed"] == 3
    assert (found["mean_wait_s"], found["span_s"]) == approx((wait, span))
    assert (found["preemptions"], found["lost_work_s"]) == (preemptions, lost)
    assert found["queues"]["b"]["mean_completion_s"] == 20
    assert found["lost_cpu_hours"] == approx(2 * lost / 3600)


def test_independent_workers_start_as_resources_become_free(simulate):
    found = simulate("submit,duration,workers,mode\n0,10,6,independent", FOUR_CPUS)
    assert (found["span_s"], found["utilization"]) == (20, 0.75)


def test_a_job_of_no_length_completes(simulate):
    found = simulate("submit,duration\n5,0\n5,0", FOUR_CPUS)
    assert (found["completed"], found["span_s"], found["utilization"]) == (2, 0, 0)


def test_utilization_is_of_gpus_if_any_job_uses_them(simulate):
    found = simulate("submit,duration,gpus\n0,10,1\n0,20,0", FOUR_CPUS + "gpus = 2")
    assert (found["utilization_of"], found["utilization"]) == ("gpus", 10 / 40)
    assert found["utilization_by_resource"]["cpus"] == 30 / 80


def test_a_job_that_cannot_run_is_counted_with_its_reason(simulate):
    found = simulate("submit,duration,workers\n0,10,1\n1,10,5\n2,10,9\nx,10,1", FOUR_CPUS)
    assert (found["jobs"], found["completed"], found["skipped"]) == (3, 1, 1)
    ((reason, count, line),) = (each.values() for each in found["not_completed"])
    assert (count, line) == (2, 3)
    assert "needs 5 workers" in reason


@pytest.mark.parametrize(("half_life", "waits"), [("none", [0, 80, 70]), ("1d", [0, 115, 50])])
def test_past_use_lets_a_newcomer_go_first(simulate, half_life, waits):
    """With a usage half-life, bo's job overtakes ana's second, as she has had 100 s already."""
    trace = "submit,duration,workers,user\n0,100,4,ana\n20,20,4,ana\n50,35,4,bo"
    found = simulate(trace, f'{FOUR_CPUS}[queues.default]\nusage_half_life = "{half_life}"')
    assert (found["mean_wait_s"], found["max_wait_s"]) == (sum(waits) / 3, max(waits))


@pytest.mark.parametrize("mode", ["gang", "elastic", "independent"])
@pytest.mark.parametrize("seed", range(3))
def test_all_allocated_time_is_either_work_or_lost(simulate, mode, seed):
    rng = random.Random(seed)
    jobs = [(rng.randrange(2000), rng.randint(1, 200), rng.randint(1, 4)) for _ in range(60)]
    rows = [f"{at},{seconds},{workers},{rng.choice('ab')}" for at, seconds, workers in jobs]
    found = simulate("\n".join(["submit,duration,workers,queue", *rows]), HALVES, "--mode", mode)
    assert found["completed"] == 60
    assert found["preemptions"]
    work = sum(seconds * workers for _, seconds, workers in jobs)
    allocated = found["utilization"] * 4 * found["span_s"]
    assert allocated == approx(work + found["lost_cpu_hours"] * 3600)
    assert (found["lost_work_s"] == 0) == (mode == "elastic")


def test_jobs_without_a_queue_are_split(simulate):
    trace = "submit,duration\n" + "".join(f"{at},1\n" for at in range(200))
    for flags, counts in [([], [100, 100]), (["--split", "a=75, b=25"], [150, 50])]:
        queues = simulate(trace, HALVES, *flags)["queues"]
        assert [queues[name]["jobs"] for name in "ab"] == approx(counts, abs=1)
    with pytest.raises(InvalidArgument, match="no leaf is called 'c'"):
        simulate(trace, HALVES, "--split", "a,c")


@pytest.mark.parametrize(
    ("queues", "rows", "counts"),
    [
        pytest.param("a]\n[queues.b]", ["ana,,"] * 4, {"a": 2, "b": 2}, id="one user is split"),
        pytest.param(
            "a]\n[queues.b]",
            ["ana,,", "ana,,", "bo,,", "cy,,"],
            {"a": 2, "b": 2},
            id="users are balanced",
        ),
        pytest.param(
            'a]\nusers = ["bo"]\n[queues.b]',
            ["ana,,"] * 3 + ["bo,,"],
            {"a": 1, "b": 3},
            id="users go where they may",
        ),
        pytest.param(
            "a]\n[queues.p.x]\n[queues.p.y]",
            [",P,"] * 4,
            {"p.x": 2, "p.y": 2},
            id="a parent's jobs stay below it",
        ),
        pytest.param(
            'a]\n[queues.b]\nlabels = ["x"]\n[nodes.m]\nlabel = "x"',
            [",,x"] * 4,
            {"b": 4},
            id="a label's jobs go where it is allowed",
        ),
    ],
)
def test_a_guessed_queue_suits_the_job(simulate, queues, rows, counts):
    trace = "submit,duration,user,queue,node_label\n" + "".join(f"0,1,{row}\n" for row in rows)
    found = simulate(trace, f"{FOUR_CPUS}[queues.{queues}")
    assert {name: queue["completed"] for name, queue in found["queues"].items()} == counts


def test_compared_configs_get_one_workload(simulate, write):
    uneven = write("uneven.toml", FOUR_CPUS + "[queues.a]\nweight = 9\n[queues.b]\nweight = 1")
    found = simulate("submit,duration\n" + "0,1\n" * 20, HALVES, "--compare", uneven)
    assert [each["queues"]["b"]["jobs"] for each in (found, found["compared"])] == [10, 10]


def test_the_manuals_example(simulate):
    directory = Path(__file__).parents[2] / "examples" / "simulate"
    found = simulate(
        directory / "jobs.csv", directory / "borrowing.toml", "--compare-mode", "elastic"
    )
    assert (found["completed"], found["skipped"], found["compared"]["completed"]) == (5, 0, 5)
    assert found["lost_work_s"] > found["compared"]["lost_work_s"] == 0


def test_two_configs_side_by_side(simulate, write):
    flags = ["--compare", write("fixed.toml", FIXED)]
    found = simulate(BORROWING, HALVES, *flags)
    assert (found["span_s"], found["compared"]["span_s"]) == (150, 200)
    text = simulate(BORROWING, HALVES, *flags, as_json=False)
    assert re.search(r"replay +config.toml +fixed.toml\n", text)
    assert re.search(r"mean wait +0s +33.3s\n", text)
    assert "starts again from the beginning" in text


def test_the_report_stands_alone_and_keeps_names_as_text(simulate, write, tmp_path):
    trace, report = write("<b>.csv", BORROWING + "0,<i>,1,a"), tmp_path / "report.html"
    simulate(trace, HALVES, "--compare-mode", "elastic", "--report", report)
    page = report.read_text()
    assert (page.count("<polygon"), page.count("<polyline")) == (4, 4)
    assert "&lt;b&gt;.csv" in page
    assert "&lt;i&gt;" in page
    assert not re.search(r"<b>|<i>|<script|src=|href=|url\(", page)
    with pytest.raises(InvalidArgument, match="would overwrite"):
        simulate(trace, HALVES, "--report", trace)


def test_a_long_replay_shows_progress(write, monkeypatch, capsys):
    from shoal.cli.commands import simulate

    monkeypatch.setattr(simulate, "_SECONDS_BETWEEN_LINES", 0)
    words = [str(write("trace", BORROWING)), "--config", str(write("config.toml", HALVES))]
    simulate.simulate(words, standalone_mode=False)
    assert "replayed 1 of 3 jobs" in capsys.readouterr().err
