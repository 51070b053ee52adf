"""The same commands on shoal and on a real Slurm. `make test-slurm` runs this under with-slurm."""

import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.slurm import slurm_up

CASES = Path(__file__).with_name("cases.sh")
NAMES = re.findall(r"^case_(\w+)\(\)", CASES.read_text(), re.MULTILINE)
HEADERS = sorted((Path(__file__).parents[5] / "shared" / "cases" / "sbatch").glob("*.sh"))
NODE = 'cpus = 8\nmemory = "16GiB"\ngpus = 2\n'  # as in with-slurm
DIFFERENCES = {
    "uneven_cpus": "each node of a job gives as much as the first",
}


@pytest.fixture(scope="module")
def shoal(tmp_path_factory):
    config = f"[nodes.n1]\n{NODE}[nodes.n2]\n{NODE}"
    with slurm_up(tmp_path_factory.mktemp("shoal"), config) as slurm:
        yield slurm


@pytest.fixture(scope="module")
def runs(request, shoal, tmp_path_factory):
    """Start the selected cases on both, several at a time, since they mostly wait."""

    def run(name, directory, env):
        command = ["timeout", "90", "bash", "-c", f'. "$0"; case_{name}', CASES]
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        done = subprocess.run(command, cwd=directory, env=env, **options)
        directory.with_suffix(".txt").write_text(done.stdout)  # to compare by hand
        directory.with_suffix(".err").write_text(done.stderr)
        return done

    items = [item for item in request.session.items if "runs" in item.fixturenames]
    with ThreadPoolExecutor(6) as ours, ThreadPoolExecutor(12) as theirs:
        yield {
            name: (
                ours.submit(run, name, tmp_path_factory.mktemp(f"{name}-shoal"), shoal.env),
                theirs.submit(run, name, tmp_path_factory.mktemp(f"{name}-slurm"), os.environ),
            )
            for name in (item.callspec.params["name"] for item in items)
        }


@pytest.mark.parametrize("name", NAMES)
def test_a_case_prints_what_it_does_on_slurm(runs, name):
    ours, theirs = (run.result() for run in runs[name])
    assert theirs.stdout, theirs.stderr
    assert "never: " not in theirs.stdout
    assert 124 not in (ours.returncode, theirs.returncode), "it timed out"
    if name in DIFFERENCES:
        assert ours.stdout != theirs.stdout, "they agree now"
        pytest.xfail(DIFFERENCES[name])
    assert ours.stdout == theirs.stdout, f"shoal: {ours.stderr}\nSlurm: {theirs.stderr}"


@pytest.mark.parametrize("header", HEADERS, ids=lambda path: path.stem)
def test_a_header_asks_for_what_it_does_on_slurm(shoal, header):
    # sbatch prints its options once it has parsed them, before it asks for nodes that are not here.
    real = subprocess.run(["sbatch", "-v", "--test-only", header], capture_output=True, text=True)
    explained = shoal.run("shoal", "slurm", "explain", header, "--json")
    is_parsed = "end of defined options" in real.stderr
    assert explained.returncode == (0 if is_parsed else 2), real.stderr + explained.stderr
    if not is_parsed:
        return
    ours = json.loads(explained.stdout)
    options = dict(re.findall(r"^sbatch: ([\w-]+) *: (.*)$", real.stderr, re.MULTILINE))
    assert ours["name"] == options.get("job-name")
    assert ours["time_limit_s"] == _seconds(options.get("time", "UNLIMITED"))
    assert (ours["array"] is not None) == ("array" in options)
    for field, option in ("nodes", "nodes"), ("tasks", "ntasks"), ("cpus_per_task",) * 2:
        if value := options.get(option.replace("_", "-")):
            assert ours[field] == int(value), field
    if not (memory := options.get("mem", "0")).startswith("0"):
        number, unit = re.fullmatch(r"(\d+)([MGT]?)", memory).groups()
        assert ours["memory_bytes_per_node"] == int(number) * 1024 ** (2 + "MGT".index(unit))


def _seconds(limit):
    if limit == "UNLIMITED":
        return None
    parts = reversed(re.split("[-:]", limit))
    units = (1, 60, 3600, 86400)
    return sum(int(part) * unit for part, unit in zip(parts, units, strict=False)) or None
