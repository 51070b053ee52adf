"""`shoal run` when the temporary folder, which holds its controller's files, is cleaned."""

import shutil

import pytest
from support.cli import shoal_running, wait_until


@pytest.fixture
def cleaned_midway(tmp_path):
    """A function that runs a job, and empties TMPDIR while the job waits for the file `go`."""

    def run_job(*arguments):
        (folder := tmp_path / "temp").mkdir()
        with shoal_running(*arguments, cwd=tmp_path, env={"TMPDIR": folder}) as run:
            wait_until(lambda: "before" in run.stdout)
            for entry in list(folder.iterdir()):
                shutil.rmtree(entry, ignore_errors=True)
            (tmp_path / "go").touch()
            return run.wait()

    return run_job


def test_no_output_is_lost(cleaned_midway, script):
    run = cleaned_midway(*script("print('before'); await_file('go'); print('after')"))
    assert (run.code, run.stdout) == (0, "before\nafter\n"), run


def test_training_goes_on_to_its_result(cleaned_midway, script):
    worker = script("""
        import shoal
        def update(state, total):
            if state == 2:
                print("before")
                await_file("go")
            return state + 1
        print(shoal.iterate(0, partitions=2, load=int, map=max, update=update, iterations=40))
    """)
    run = cleaned_midway("-n", 2, *worker)
    assert (run.code, run.stdout.count("state=40")) == (0, 2), run


def test_a_job_whose_shipped_files_are_gone_fails_and_names_the_folder(cleaned_midway, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "job.sh").write_text("echo before; sleep 600")
    run = cleaned_midway("--ship", "code", "--", "sh", "job.sh")
    assert run.code == 1
    assert f"temporary folder {tmp_path / 'temp'} was cleaned" in run.stderr
