"""A test of the dashboard in a real browser, from signing in through a preemption to cancelling."""

import re
import shlex

from playwright.sync_api import expect
from support import training
from support.browser import browser_page
from support.cluster import cluster_up

CONFIG = """
    [queues.prod]
    capacity = 50
    [queues.research]
    capacity = 50
    [queues.research.vision]
    [preemption]
    interval = "0.1s"
    [nodes.n]
    cpus = 1
    count = 2
"""
SCRIPT = "<script>alert(1)</script>"
IMAGE = "<img src=x onerror=alert(2)>"
TRAINING = training.command({"slow_until": "never", "options": {"iterations": None}})


def test_from_signing_in_through_a_preemption_to_cancelling(tmp_path):
    with cluster_up(tmp_path, CONFIG) as cluster, browser_page() as page:
        surprises = []
        page.on("dialog", lambda dialog: (surprises.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", lambda error: surprises.append(error))
        page.on("console", lambda line: "Policy" in line.text and surprises.append(line.text))
        page.on("request", lambda r: r.url.startswith(cluster.address) or surprises.append(r.url))
        token, command = (
            cluster.client.add_token("ana"),
            f"echo '{IMAGE}'; exec {shlex.join(TRAINING)}",
        )
        flags = {"queue": "vision", "workers": "1:2", "name": SCRIPT}
        job = cluster.submit(command, client=cluster.client_of("ana"), **flags)

        page.goto(cluster.address)
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("That token is wrong")
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")

        # Guaranteed, maximum, used and borrowed. From here on the page is never reloaded.
        vision = page.locator("#queues tr", has_text="vision").locator(".number")
        expect(vision).to_have_text(["50%", "100%", "100%", "50%"])
        expect(page.locator("#jobs tr", has_text=SCRIPT)).to_contain_text(
            re.compile(r"2 of 1.2\s+\d")
        )
        owner = cluster.submit("sleep 600", queue="prod")
        expect(vision).to_have_text(["50%", "100%", "50%", "0%"])
        expect(page.locator("#queues tr", has_text="vision")).to_contain_text("to grow")

        page.get_by_role("link", name=SCRIPT).click()
        expect(page.get_by_role("heading", level=1)).to_contain_text(SCRIPT)
        expect(page.locator("#timeline circle.preempted")).to_have_count(1)
        expect(page.locator("#facts")).to_contain_text(re.compile(r"\d+ done, 0 repeated"))
        expect(page.locator("#logs pre").first).to_contain_text(IMAGE)
        expect(page.locator("#events")).to_contain_text(f"job {owner}")

        waiting = cluster.submit("true", queue="prod", workers=2)
        page.goto(f"{cluster.address}/jobs")
        page.get_by_label("State").select_option("queued")
        page.get_by_role("button", name="Filter").click()
        page.get_by_role("link", name=waiting, exact=True).click()
        expect(page.locator("#why")).to_contain_text(cluster.client.why(waiting).message[1:30])
        expect(page.get_by_text("Cancel job")).to_have_count(0)

        page.set_viewport_size({"width": 360, "height": 700})
        for path in ["/", "/jobs", "/nodes", "/usage", "/docs", f"/jobs/{job}"]:
            page.goto(cluster.address + path)
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, path

        cluster.kill()
        expect(page.get_by_role("alert")).to_contain_text("not answering")
        cluster.start()
        expect(page.get_by_role("alert")).to_be_hidden()
        page.get_by_text("Cancel job").click()
        page.get_by_role("button", name="Yes, cancel it").click()
        expect(page.get_by_role("heading", level=1)).to_contain_text("cancelled")
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
        assert not surprises
