"""Time `true` through shoal on Ray and through Ray's own Jobs API: `python -m benchmarks.on_ray`.

Both use one Ray cluster, in alternation, from submission until the client knows that the job has
finished. Ray's status is polled every 10 ms. It all runs in a loopback-only namespace.
"""

import argparse
import sys
import time
from collections.abc import Sequence

from benchmarks.cluster import run_jobs, seconds
from benchmarks.controller import shoal_up
from benchmarks.support import loopback
from benchmarks.support.figures import print_figure, print_ratio


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=9)
    turns = parser.parse_args(argv).turns
    loopback.enter()
    import ray
    from ray.job_submission import JobSubmissionClient

    context = ray.init("local", num_cpus=2, include_dashboard=True, logging_level="ERROR")
    jobs = JobSubmissionClient(f"http://{context.dashboard_url}")

    def ray_job() -> None:
        job = jobs.submit_job(entrypoint="true")
        while not (status := jobs.get_job_status(job)).is_terminal():
            time.sleep(0.01)
        if status != "SUCCEEDED":
            sys.exit(f"Ray's job ended as {status}")

    with shoal_up("", "--ray", context.address_info["gcs_address"]) as on_ray, shoal_up() as local:
        sides = {
            "Ray Jobs": ray_job,
            "shoal on Ray": lambda: run_jobs(on_ray.client, 1),
            "shoal, local engine": lambda: run_jobs(local.client, 1),
        }
        trials: dict[str, list[float]] = {side: [] for side in sides}
        for _ in range(turns + 1):
            for side, run in sides.items():
                time.sleep(1)  # Ray starts a spare worker process after each of its jobs
                trials[side].append(seconds(run) * 1000)
    ray.shutdown()
    for side, target in zip(sides, [None, 0.25, 0.03], strict=True):
        print_figure(f"`true` to finished, ms: {side}", trials[side][1:])
        if target:
            print_ratio(
                f"{side} / Ray Jobs", trials[side][1:], trials["Ray Jobs"][1:], below=target
            )


if __name__ == "__main__":
    main(sys.argv[1:])
