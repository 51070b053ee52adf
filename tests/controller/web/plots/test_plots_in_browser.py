"""Each plot of the dashboard, drawn in a browser from real jobs, with a stand-in for NVML."""

import re
import sys
import time

import pytest
from playwright.sync_api import expect
from support.browser import PHONE, overflow, refresh
from support.cli import wait_until
from support.cluster import cluster_up
from support.stand_in_gpus import set_load, with_gpus

from shoal.controller.web.dashboard.plots.zone import utc_offsets

CONFIG = """
[nodes.a]
cpus = 4
memory = "8GiB"
gpus = 3
[queues.default]
capacity = 25
[queues.owner]
capacity = 75
[preemption]
interval = "0.1s"
grace = "0.1s"
"""
HOSTILE = '<img src=x onerror=alert(1)></script>"{{7*7}}' + "w" * 120
# Obeys each file that appears: steps with their losses, or "fail".
FOLLOWER = f"""
import os, pathlib, time, shoal
while True:
    for path in sorted(pathlib.Path().glob("order-*")):
        order = path.read_text()
        path.unlink()
        if order == "fail":
            raise SystemExit(3)
        for step, loss in map(str.split, order.split(",")):
            shoal.log({{"loss": float(loss), {HOSTILE!r}: 1}}, step=int(step))
    time.sleep(0.05)
"""
SWEEP = """
import os, shoal
for step in range(5):
    shoal.log(loss=int(os.environ["SHOAL_ARRAY_INDEX"]) + step / 10, step=step)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plots")
    env = with_gpus(directory) | {"CUDA_VISIBLE_DEVICES": "0,1,2"}
    with cluster_up(directory, CONFIG, env=env) as cluster:
        yield cluster


def order(cluster, text):
    (draft := cluster.directory / "draft").write_text(text)
    path = draft.replace(draft.with_name("order-1"))
    wait_until(lambda: not path.exists())


def log(cluster, job, text):
    order(cluster, text)
    last = float(text.split()[-1])
    wait_until(
        lambda: (loss := cluster.client.metrics(job).get("loss")) and loss.values[-1] == last
    )


@pytest.fixture(scope="module")
def job(cluster):
    """A running job that failed after step 10, and was preempted after step 20."""
    set_load(cluster.directory, 0, 90, 30 << 30)
    set_load(cluster.directory, 1, 0, 1 << 30)
    command = [sys.executable, "-c", FOLLOWER]
    flags = {"cpus": 2, "gpus": 2, "memory": "1GiB", "max_restarts": 1, "name": HOSTILE[:60]}
    job = cluster.submit(command, client=cluster.client_of("ana"), **flags)
    log(cluster, job, "0 8, 5 nan, 10 4")
    order(cluster, "fail")
    log(cluster, job, "20 2")
    cluster.wait(cluster.submit("true", queue="owner", cpus=3))
    log(cluster, job, "30 1, 40 0.5")
    return job


def plot(page, card, title):
    return page.locator(f"#{card} figure", has=page.get_by_role("heading", name=title, exact=True))


def value(figure, label):
    """Return the cell of the legend with a line's value."""
    row = figure.locator(".u-series", has=figure.page.get_by_text(label, exact=True))
    return row.locator("td")


def point_at(figure, fraction):
    area = figure.locator(".u-over")
    area.hover(position={"x": fraction * area.bounding_box()["width"], "y": 60})


def mark_positions(figure):
    return figure.locator(".plot-mark").evaluate_all("all => all.map((e) => e.style.left)")


def pixels(figure, colour):
    """Return how many of the canvas's pixels have this colour."""
    return figure.locator("canvas").evaluate(
        """(canvas, rgb) => {
          const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
          const isIt = (_, i) => i % 4 == 0 && rgb.every((n, k) => Math.abs(data[i + k] - n) < 4);
          return data.filter(isIt).length;
        }""",
        list(bytes.fromhex(colour)),
    )


def test_a_metric_has_its_jobs_failures_preemptions_and_workers_on_one_axis(visit, job):
    page = visit(f"/jobs/{job}", user="ana")
    loss = plot(page, "metrics", "loss")
    expect(value(loss, "value")).to_have_text("0.5")
    expect(value(loss, "workers")).to_have_text("1")
    expect(loss.locator("figcaption")).to_have_text("1 preemption1 failureNaN at step 5.")
    assert mark_positions(loss) == ["25%", "50%"]
    expect(loss.locator(".plot-mark.failed")).to_have_attribute("title", re.compile("with code 3"))
    assert pixels(loss, "17718c") > 100
    point_at(loss, 0.5)
    expect(value(loss, "step")).to_have_text("20")
    expect(value(loss, "value")).to_have_text("2")

    page.emulate_media(color_scheme="dark")
    wait_until(lambda: pixels(loss, "55b6d4") > 100)
    page.get_by_label("Metrics: axis").select_option("time")
    expect(value(loss, "at")).to_have_text(re.compile(r"\d\d-\d\d \d\d:\d\d:\d\d"))
    expect(loss.locator(".plot-mark")).to_have_count(2)


def test_a_plot_follows_its_job_in_place_and_keeps_its_zoom(cluster, visit, job):
    page = visit(f"/jobs/{job}")
    loss = plot(page, "metrics", "loss")
    loss.get_by_role("button", name="log").click()
    point_at(loss, 0.4)
    page.mouse.down()
    point_at(loss, 0.8)
    page.mouse.up()
    expect(loss.locator(".plot-mark")).to_have_count(1)
    page.mouse.move(0, 0)
    canvas = loss.locator("canvas").element_handle()

    log(cluster, job, "40 0.25")
    refresh(page)
    expect(value(loss, "value")).to_have_text("0.25")
    assert canvas.evaluate("(canvas) => canvas.isConnected")
    expect(loss.locator(".plot-mark")).to_have_count(1)
    loss.get_by_role("button", name="reset zoom").click()
    expect(loss.locator(".plot-mark")).to_have_count(2)
    log(cluster, job, "40 0.5")


def test_a_name_stays_text_and_fits_a_phone(visit, job):
    page = visit(f"/jobs/{job}")
    expect(value(plot(page, "metrics", HOSTILE), "value")).to_have_text("1")
    expect(page.locator("main img")).to_have_count(0)
    page.set_viewport_size(PHONE)
    canvas = plot(page, "metrics", HOSTILE).locator("canvas")
    wait_until(lambda: 300 < canvas.bounding_box()["width"] < PHONE["width"])
    assert overflow(page) <= 0


def test_use_is_drawn_against_the_request_for_anyone_and_metrics_are_not(cluster, visit, job):
    page = visit(f"/jobs/{job}", user="ben")
    expect(value(plot(page, "use", "Busy CPUs"), "asked for")).to_have_text("2")
    expect(value(plot(page, "use", "Memory"), "asked for")).to_have_text("1 GiB")
    expect(value(plot(page, "use", "Memory"), "used")).to_have_text(re.compile(r"[\d.]+ MiB"))
    expect(value(plot(page, "use", "Busy GPUs"), "asked for")).to_have_text("2")
    expect(value(plot(page, "use", "GPU memory"), "used")).to_have_text("31 GiB")
    assert page.request.get(f"/plots/jobs/{job}/metrics").json()["plots"] == []
    expect(page.locator("#metrics")).to_be_hidden()
    page.context.clear_cookies()
    for path in (f"jobs/{job}/use", f"jobs/{job}/metrics", "queues"):
        assert page.request.get(f"/plots/{path}", max_redirects=0).status == 303


def test_an_arrays_elements_are_side_by_side_ten_at_a_time(cluster, visit):
    script = f'case $SHOAL_ARRAY_INDEX in 1|2|11) exec {sys.executable} -c "$0";; esac'
    array = cluster.submit(["sh", "-c", script, SWEEP], array="0-11", queue="owner")
    cluster.wait(array)
    page = visit(f"/jobs/{array}", viewport=PHONE)
    loss = plot(page, "metrics", "loss")
    expect(value(loss, f"{array}_1")).to_have_text("1.4")
    expect(value(loss, f"{array}_2")).to_have_text("2.4")
    assert pixels(loss, "d1670a") > 100
    loss.get_by_text(f"{array}_1").click()
    wait_until(lambda: pixels(loss, "d1670a") == 0)
    page.get_by_label("Metrics: elements").select_option(label="elements 10 to 11")
    expect(loss.locator(".u-series.curve")).to_have_text([f"{array}_1111.4"])
    assert overflow(page) <= 0


def test_values_and_steps_at_the_limits_of_floats_are_drawn(cluster, visit):
    script = """
import shoal
shoal.log(last=1, step=2**53)
for step, sign in enumerate([-1, 1]):
    shoal.log(huge=sign * 3e38, tiny=(2 + sign) * 1e-40, zero=0, nan=float("nan"), step=step)
    shoal.log(close=1 + step * 2e-16, large=1e16 + 2 * step, wide=1e-300 * 1e300**step, step=step)
"""
    job = cluster.wait(cluster.submit([sys.executable, "-c", script], queue="owner")).id
    page = visit(f"/jobs/{job}")
    shown = ["1", "3e+38", "3e-40", "0", "\N{EN DASH}", "1", "1e+16", "1"]
    expect(page.locator("#metrics .curve td")).to_have_text(shown)
    for button in page.locator("#metrics").get_by_role("button", name="log").all():
        button.click()
    for title in ("last", "huge", "tiny", "zero", "close", "large", "wide"):
        assert pixels(plot(page, "metrics", title), "17718c"), title


def test_each_gpu_has_its_holder_and_how_busy_it_is(cluster, visit, job):
    page = visit("/nodes", user="ben", viewport=PHONE)
    expect(page.locator(".gpu .badge")).to_have_text(["busy", "idle", "free"])
    first = page.locator(".gpu").first
    expect(first).to_contain_text(re.compile(r"90% busy\s*30 GiB / 80 GiB"))
    expect(first.get_by_role("link")).to_contain_text(f"{job} {HOSTILE[:30]}")
    expect(first).to_contain_text("ana")
    assert overflow(page) <= 0

    page.goto("/nodes/a")
    set_load(cluster.directory, 2, 50)
    expect(page.locator(".gpu .badge").last).to_have_text("outside")
    first.get_by_role("link").click()
    expect(page).to_have_url(re.compile(f"/jobs/{job}$"))


def test_a_queues_use_is_drawn_against_its_guarantee_across_a_restart(cluster, visit, job):
    page = visit("/")
    default = plot(page, "shares", "default")
    expect(value(default, "used")).to_have_text("66.7%")
    expect(value(default, "guaranteed")).to_have_text("25%")
    expect(value(plot(page, "shares", "owner"), "guaranteed")).to_have_text("75%")

    cluster.stop()
    cluster.start()
    cluster.client.cancel(job)
    expect(value(default, "used")).to_have_text("0%")
    used = page.request.get("/plots/queues?seconds=604800").json()["plots"][0]["lines"][0]["y"]
    gap = used.index(None, 1)
    assert used[gap - 1] == 0.6667


def test_a_time_is_shown_with_the_offset_that_its_zone_had_then(visit):
    change = 1711846800  # 31 March 2024, when 02:00 became 03:00
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        offsets = utc_offsets(change + 300 * 86400)
    time.tzset()
    shown = """async ([offsets, times]) => {
        const script = document.querySelector("script[src*='plots.js']").src;
        const { zone, VALUE } = await import(new URL("plot-format.js", script));
        zone.offsets = offsets;
        return times.map(VALUE.time);
    }"""
    times = [change - 1, change, change + 300 * 86400]
    assert visit("/").evaluate(shown, [offsets, times]) == [
        "03-31 01:59:59",
        "03-31 03:00:00",
        "01-25 02:00:00",
    ]
