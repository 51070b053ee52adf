"""The arguments and environment that `shoal run` gives a worker, and the input that it refuses."""

import json
import os
import subprocess
import sys

import pytest
from support.cli import shoal_run


def test_f4_arguments_arrive_as_in_a_direct_run(tmp_path):
    arguments = ["", "two words", """{'lr': "0.1"}""", "$HOME", "*", "a;b", "--queue", "größe"]
    arguments += ["new\nline", "--", "--help", os.fsdecode(b"\xff")]
    command = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv))", *arguments]
    assert shoal_run("--", *command, cwd=tmp_path).stdout_bytes == subprocess.check_output(command)


def test_f4_the_shell_form(tmp_path):
    assert shoal_run("--", "sh", "-c", "echo hi > out.txt", cwd=tmp_path).code == 0
    assert (tmp_path / "out.txt").read_text() == "hi\n"


def test_a_worker_gets_the_submitters_environment_without_the_token(tmp_path, script):
    flags = "--mode", "independent", "--cpus", 3, "--env", "FLAG=a=b"
    worker = script("print(json.dumps({**os.environ, 'cwd': os.getcwd()}))")
    run = shoal_run(*flags, *worker, cwd=tmp_path, env={"MINE": "1", "SHOAL_TOKEN": "secret"})
    variables = json.loads(run.stdout)
    expected = {"MINE": "1", "FLAG": "a=b", "OMP_NUM_THREADS": "3", "cwd": str(tmp_path)}
    expected |= {"SHOAL_JOB_ID": "1", "SHOAL_NODE": "local", "CUDA_VISIBLE_DEVICES": ""}
    assert variables.items() >= expected.items()
    assert not variables.keys() & {"SHOAL_TOKEN", "RANK"}


POOLS = """
    import numpy as np, threadpoolctl
    def pool():
        np.ones((64, 64)) @ np.ones((64, 64))
        return max(library["num_threads"] for library in threadpoolctl.threadpool_info())
"""
needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core")


@needs_two_cores
@pytest.mark.parametrize("mode", ["independent", "gang"])
@pytest.mark.parametrize(("env", "threads"), [({}, 1), ({"OMP_NUM_THREADS": 2}, 2)])
def test_f5_one_math_thread_unless_the_job_says_otherwise(tmp_path, script, mode, env, threads):
    run = shoal_run(
        "-n", 2, "--mode", mode, *script(POOLS + "    print(pool())"), cwd=tmp_path, env=env
    )
    assert sorted(run.stdout.splitlines()) == [f"[0] {threads}", f"[1] {threads}"], run


@needs_two_cores
@pytest.mark.parametrize(("env", "outside"), [({}, 1), ({"OMP_NUM_THREADS": 2}, 2)])
def test_f5_inside_iterate_its_threads_argument_decides(tmp_path, script, env, outside):
    source = """
    import shoal
    job = dict(partitions=2, load=int, map=lambda *_: pool(), update=lambda _, total: total)
    sums = [shoal.iterate(0, **job, iterations=1, **more).state for more in ({}, {"threads": 2})]
    print(*sums, pool())
    """
    run = shoal_run("-n", "2:2", *script(POOLS + source), cwd=tmp_path, env=env)
    assert sorted(run.stdout.splitlines()) == [f"[{slot}] 2 4 {outside}" for slot in (0, 1)], run


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ([], 2, "no command was given"),
        (["-n", "0", "true"], 2, "at least 1 worker"),
        (["-n", "4:2", "true"], 2, "minimum above its maximum"),
        (["--memory", "lots", "true"], 2, "'lots' is not a size"),
        (["--cpus", "many", "true"], 2, "--cpus"),
        (["--env", "NAME", "true"], 2, "NAME=VALUE"),
        (["--events", "no/such/directory", "true"], 2, "cannot write --events"),
        (["--bogus", "true"], 2, "--bogus"),
        (["-n", "2:3", "--", "no-such-program"], 127, "command not found"),
        (["--", "echo hi > out.txt"], 127, "sh -c"),
        (["--", "train.py"], 127, "./train.py"),
        (["--", "./train.py"], 127, "executable"),
    ],
    ids=str,
)
def test_bad_input_gets_one_clear_line(tmp_path, arguments, code, words):
    (tmp_path / "train.py").touch()
    run = shoal_run(*arguments, cwd=tmp_path)
    (line,) = run.stderr.splitlines()
    assert line.startswith("shoal: ")
    assert words in line
    assert (run.code, run.stdout) == (code, "")
