"""Tests that no route, page or command shows another user text that came from a job."""

import sys
from collections import defaultdict

import httpx
import pytest
from fastapi.openapi.utils import get_openapi
from support.cli import TIMEOUT, wait_until
from support.cluster import cluster_up

from shoal.controller.web.dashboard import routes
from shoal.protocol.codec import encode
from shoal.records.jobs import JobSpec

SECRET = "s3cr3tX9"
# With "linger" it ignores SIGTERM after the error, and so stays in the state of being stopped.
FAILS_TO_LOAD = """
import signal, sys, time, shoal
def load(partition):
    raise ValueError(f"cannot open {sys.argv[1]}")
if "linger" in sys.argv:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
try:
    shoal.iterate(0, load=load, map=min, update=min, partitions=1, iterations=1)
finally:
    time.sleep(600 if "linger" in sys.argv else 0)
"""


class Jobs:
    """Ana's jobs, each with the secret in another place, on a cluster that Eve uses too."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.tokens = {user: cluster.client.add_token(user) for user in ("ana", "eve")}
        self.eve = cluster.client_of("eve")
        loads = (sys.executable, "-c", FAILS_TO_LOAD, f"db://me:{SECRET}@store")
        commands = {
            "quoted": (f"python train.py --key={SECRET}",),
            "assignment": (f"API_KEY={SECRET}", "python", "train.py"),
            "slash": (f"API_KEY=a/{SECRET}", "true"),
            "bare": (SECRET,),
            "script": ("env", f"KEY={SECRET}", "sh", "absent.sh", f"{SECRET}.py"),
            "output": ("sh", "-c", "echo $KEY; exit 3"),
        }
        self.ids = {kind: self.submit(command=command) for kind, command in commands.items()}
        self.ids["directory"] = self.submit(command=("true",), directory=f"/{SECRET}")
        self.ids["exception"] = self.submit(command=loads, min_workers=2, max_workers=2)
        for job in self.ids.values():
            assert cluster.wait(job).state == "failed"
        self.ids["stopping"] = job = self.submit(command=(*loads, "linger"))
        wait_until(lambda: cluster.client.why(job).reason == "stopping")

    def submit(self, **fields):
        spec = JobSpec(environment=self.cluster.env | {"KEY": SECRET}, **fields)
        return self.request("ana", "POST", "/api/v1/jobs", content=encode(spec)).json()

    def request(self, user, method, path, **options):
        headers = {"Authorization": f"Bearer {self.tokens[user]}"}
        url = self.cluster.address + path
        return httpx.request(
            method, url, headers=headers, timeout=TIMEOUT, trust_env=False, **options
        )

    def paths(self):
        """Every path that can be read: those of the API's document, and the dashboard's pages."""
        described = self.request("eve", "GET", "/openapi.json").json()["paths"]
        api = [path for path, methods in described.items() if "get" in methods]
        dashboard = get_openapi(title="-", version="-", routes=routes.router.routes)["paths"]
        pages = [path for path, methods in dashboard.items() if "get" in methods]
        assert len(api) >= 10
        assert len(pages) >= 5
        values = [defaultdict(lambda: "0", job=job, name="n") for job in self.ids.values()]
        return sorted({path.format_map(each) for path in api + pages for each in values})


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    config = '[preemption]\ngrace = "10m"\n[nodes.n]\ncpus = 8'
    with cluster_up(tmp_path_factory.mktemp("cluster"), config) as cluster:
        yield Jobs(cluster)


def test_no_route_or_page_shows_another_user_a_secret(jobs):
    def leaks(user):
        return [path for path in jobs.paths() if SECRET in jobs.request(user, "GET", path).text]

    assert leaks("eve") == []
    shown_to_owner = set(leaks("ana"))
    for job in jobs.ids.values():
        assert {f"/api/v1/jobs/{job}", f"/jobs/{job}"} <= shown_to_owner
        watch = jobs.request("eve", "POST", f"/api/v1/jobs/{job}/watch")
        assert (watch.status_code, SECRET in watch.text) == (403, False)


def test_no_command_shows_another_user_a_secret(jobs):
    as_eve = {"SHOAL_ADDRESS": jobs.cluster.address, "SHOAL_TOKEN": jobs.tokens["eve"]}
    for arguments in ["export"], ["wait", jobs.ids["exception"]]:
        done = jobs.cluster.shoal(*arguments, env=as_eve)
        assert "failed" in done.stdout + done.stderr
        assert SECRET not in done.stdout + done.stderr


def test_another_user_still_learns_what_shoal_itself_knows(jobs):
    seen = {kind: jobs.eve.status(job) for kind, job in jobs.ids.items()}
    assert (seen["output"].name, seen["output"].reason) == ("sh", "worker 0 exited with code 3")
    assert seen["script"].name == "absent.sh"
    assert seen["exception"].name.startswith("python")
    assert "load for partition 0 raised an error (" in seen["exception"].reason
    assert seen["quoted"].reason.startswith("worker 0 could not start (details are for")
    assert SECRET in jobs.cluster.client.status(jobs.ids["exception"]).reason
    assert SECRET in jobs.cluster.running(jobs.ids["stopping"])[0].leaving.reason
    assert "raised an error" in jobs.eve.why(jobs.ids["stopping"]).message


@pytest.mark.parametrize(
    "reason",
    [
        "worker 1 was killed by SIGKILL (signal 9). It has failed 2 times, and --max-restarts "
        "allows 1 restart",
        "was killed for using 1.5 GiB of memory, over its limit of 100 MiB (raise --memory)",
        "it was preempted: queue 'a.b' takes back its share, for job 12",
        "worker 0 was lost with node gpu-1.lab: nothing was heard from it for 8s",
        "it reached its time limit of 1h30m (raise --time-limit)",
        "it reached its time limit of 1h (raise --time-limit). To go on from its own save, run it "
        "again, or add --on-time-limit requeue",
        "worker 1 called shoal.requeue()",
        "signal 10 from ana",
        "worker 2 hung in map for partition 1 in iteration 7, past round_timeout=0.5s",
        "cancelled by ana@lab.org; node a is lost and node b is lost, so its processes there may "
        "still be running",
        "worker 0 began another call of iterate or train, though the one before it had not ended "
        "(let a failed script exit, and leave retries to --max-restarts)",
    ],
)
def test_a_reason_is_shown_as_far_as_it_is_in_shoals_words(reason):
    from shoal.controller.api.visibility import public_reason

    assert public_reason(reason) == reason
    assert public_reason(f"{reason}: {SECRET}").startswith(f"{reason} (details")
    for unknown in f"{reason}: {SECRET}", f"{SECRET}: {reason}", f"KeyError: {reason}; {SECRET}":
        assert SECRET not in public_reason(unknown)
    assert "cancelled" not in public_reason(f"load raised cancelled by {SECRET}")
