"""Retakes the manual's pictures of the dashboard: `python tests/pictures.py`.

It starts a real cluster on loopback, where a training job borrows every CPU, loses a worker, and
shrinks for another queue. It needs the `test` extra and Chromium.
"""

import os
import signal
import sys
import tempfile
from pathlib import Path

from support.browser import chromium, dashboard_page
from support.cli import wait_until
from support.cluster import cluster_up
from support.manual import ROOT

WINDOW = {"width": 1100, "height": 1400}
CONFIG = """
[queues.prod]
capacity = 50
[queues.research]
capacity = 50
[queues.research.vision]
weight = 3
[queues.research.speech]
weight = 1
[nodes.node]
cpus = 4
memory = "16GiB"
count = 2
"""
TRAINING = """
import time
import numpy as np
import shoal

def load(partition):
    x = np.random.default_rng(partition).normal(size=(500, 20))
    return x, x @ np.linspace(-1, 1, 20) > 0

def measure(weights, data):
    time.sleep(0.05)  # a step of a real model takes longer than this one's
    rows = shoal.current().rng.integers(500, size=32)
    x, y = data[0][rows], data[1][rows]
    p = 1 / (1 + np.exp(-x @ weights))
    loss = -np.log(np.where(y, p, 1 - p)).mean()
    return {"gradient": x.T @ (p - y) / 32, "loss": loss, "accuracy": ((p > 0.5) == y).mean()}

def update(weights, total):
    shoal.log(loss=total["loss"] / 8, accuracy=total["accuracy"] / 8)
    return weights - 0.01 * total["gradient"]

shoal.iterate(np.zeros(20), partitions=8, load=load, map=measure, update=update)
"""


def make_history(cluster):
    """Run the jobs that the pictures show, and return the training job's id."""
    ana, bo = cluster.client_of("ana"), cluster.client_of("bo")
    (cluster.directory / "train.py").write_text(TRAINING)
    os.chdir(cluster.directory)
    cluster.wait(ana.submit(["true"], queue="vision", name="prepare-data"))
    job = ana.submit(["python", "train.py"], queue="vision", workers="1:4", cpus=2, memory="1GiB")
    ana.submit(["true"], queue="vision", name="evaluate", after=[job])

    def train_for(steps):
        def done():
            return len(series.steps) if (series := ana.metrics(job).get("loss")) else 0

        goal = done() + steps
        wait_until(lambda: done() >= goal)

    cluster.await_running(job, 4)
    train_for(80)
    os.kill(cluster.running(job)[1].pid, signal.SIGKILL)
    train_for(80)
    bo.submit(["sleep", "600"], queue="prod", name="nightly-eval", workers=2)
    train_for(60)
    bo.submit(["sleep", "600"], queue="speech", name="sweep", array="0-19%2")
    train_for(60)
    return job


def photograph(page, path, last_card, file):
    """Save the page at `path`, from its top to the end of a card with plots."""
    page.goto(path)
    page.locator(f"{last_card} canvas").first.wait_for()
    card = page.locator(last_card).bounding_box()
    clip = {"x": 0, "y": 0, "width": WINDOW["width"], "height": card["y"] + card["height"] + 12}
    page.screenshot(path=ROOT / "docs" / file, clip=clip)


def main():
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with (
        tempfile.TemporaryDirectory() as directory,
        chromium() as browser,
        cluster_up(directory, CONFIG) as cluster,
    ):
        token = cluster.client.add_token("ana")
        with dashboard_page(browser, cluster, "/nodes", token, viewport=WINDOW) as page:
            job = make_history(cluster)
            photograph(page, f"/jobs/{job}", "#metrics", "job.png")
            photograph(page, "/", "#shares", "dashboard.png")


if __name__ == "__main__":
    main()
