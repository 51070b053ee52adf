"""A process that calls `iterate` again after a call that did not finish."""

import shlex

import pytest
from support.cli import shoal_run
from support.counting import output_of, run_script, script

RETRY = """
    def retry(function):
        while True:
            try:
                return function()
            except KeyboardInterrupt:
                pass
"""


def test_a_retry_resumes_and_leaves_the_numbers_that_a_new_process_expects(tmp_path):
    stages = "print(count(retry(count), 2), updates)"
    interrupted = output_of(tmp_path, RETRY, "stop_at[3] = KeyboardInterrupt", stages)
    assert interrupted == "7 [0, 1, 2, 3, 4, 0, 1]\n"
    assert output_of(tmp_path, RETRY, stages) == "7 []\n"


def test_a_retry_of_two_stages_gives_each_its_own_checkpoint(tmp_path):
    stages = """
        def stages():
            first = count(0, 3)
            if len(updates) == 3:
                stop_at[2] = KeyboardInterrupt
            return first, count(100, 3)
        print(retry(stages), updates)
    """
    assert output_of(tmp_path, RETRY, stages) == "(3, 103) [0, 1, 2, 0, 1, 2]\n"


def test_a_retry_that_could_mean_either_of_two_calls_is_refused(tmp_path):
    stages = """
        def stages():
            for stage in range(2):
                stop_at.update({2: KeyboardInterrupt} if len(updates) == 5 else {})
                count()
        retry(stages)
    """
    errors = run_script(tmp_path, RETRY, stages).stderr
    assert "call 1 of run.steps, train or iterate did not finish" in errors


def test_a_fresh_start_beside_another_checkpoint_says_so(tmp_path):
    (line,) = run_script(tmp_path, "count(); count()").stderr.splitlines()
    assert "call 1 " in line
    assert "starts from iteration 0" in line


def test_a_refusal_holds_when_the_call_is_made_again(tmp_path):
    output_of(tmp_path, "count(checkpoint=None); count()")
    twice = """
        from shoal.errors import CheckpointError
        for _ in range(2):
            try:
                count()
            except CheckpointError as error:
                print("another call" in str(error))
    """
    assert output_of(tmp_path, twice) == "True\nTrue\n"


@pytest.mark.parametrize("is_new_process", [False, True])
def test_in_a_job_the_next_call_is_refused(tmp_path, is_new_process):
    command = script(RETRY, "stop_at[3] = KeyboardInterrupt; retry(count)")
    if is_new_process:
        once = shlex.join(script("stop_at[3] = SystemExit(1); count(checkpoint=None)"))
        command = ["sh", "-c", f"{once} || {once}"]
    run = shoal_run("-n", "1:1", "--max-restarts", 0, "--", *command, cwd=tmp_path)
    assert run.code != 0
    # A new process that takes seconds to start is first noticed as the death of the old one.
    if not (is_new_process and "lost its training script" in run.stderr):
        assert "had not ended (let a failed script exit, and leave retries to" in run.stderr, run


def test_in_a_job_a_retry_of_a_call_that_was_interrupted_after_its_commit_is_refused(tmp_path):
    interrupted_once = """
        from shoal.training.checkpoint.of_job import JobCheckpoints
        take_result = JobCheckpoints.take_result
        def interrupt(*_):
            JobCheckpoints.take_result = take_result
            raise KeyboardInterrupt
        JobCheckpoints.take_result = interrupt
        retry(count)
    """
    run = shoal_run("-n", "1:1", "--", *script(RETRY, interrupted_once), cwd=tmp_path)
    assert run.code != 0
    assert "did not finish, and in a job it cannot be made again" in run.stderr, run
