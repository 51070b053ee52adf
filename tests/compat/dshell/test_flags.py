"""DistributedShell's flags and exit codes, up to the point where a job would be submitted."""

import shlex
from types import SimpleNamespace

import pytest

from shoal.cli.commands import dshell
from shoal.records.jobs import JobState, Mode
from shoal.resources import Resources

TRUE = "--shell_command true "


@pytest.fixture
def submitted(monkeypatch):
    """Return a function that gives the JobSpec and timeout of a `shoal dshell` command line."""

    def submitted(line):
        calls = []

        def run_and_follow(spec, timeout):
            calls.append((spec, timeout))
            return SimpleNamespace(state=JobState.SUCCEEDED)

        monkeypatch.setattr(dshell, "run_and_follow", run_and_follow)
        assert dshell.main(shlex.split(line)) == 0
        return calls[0]

    return submitted


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("", "mode", Mode.INDEPENDENT),
        ("", "name", "DistributedShell"),
        ("", "resources", Resources(1000)),
        ("-num_containers 3 -jar absent.jar -debug", "max_workers", 3),
        ("--num_containers=3 --num_containers 5", "max_workers", 3),
        ("--num_containers 9 --placement_spec 'zk(3),NOTIN,NODE,zk:db=2'", "max_workers", 5),
        ("--master_memory 9999999 --master_anything x", "resources", Resources(1000)),
        ("--container_memory 128 --container_vcores 2", "resources", Resources(2000, 128 << 20)),
        (
            "--container_memory 1 --container_resources memory-mb=256,vcores=3,yarn.io/gpu=1",
            "resources",
            Resources(3000, 256 << 20, 1),
        ),
        ("--container_resources [memory=2Gi]", "resources", Resources(1000, 2 << 30)),
        ("--priority -2", "priority", -2),
        ("--queue root.a", "queue", "root.a"),
        ("--node_label_expression ''", "node_label", ""),
        ("--container_max_retries 3", "max_restarts", 0),
        ("--container_max_retries 3 --container_retry_policy 1", "max_restarts", 3),
    ],
)
def test_flags_describe_the_job(submitted, line, field, value):
    assert getattr(submitted(TRUE + line)[0], field) == value


@pytest.mark.parametrize(
    ("line", "seconds"),
    [("", 600), ("--timeout 1500", 1.5), ("--timeout 0", None), ("-timeout -1", None)],
)
def test_the_timeout_is_in_milliseconds(submitted, line, seconds):
    assert submitted(TRUE + line)[1] == seconds


def test_a_misspelt_flag_among_the_arguments_is_pointed_out(submitted, capsys):
    spec, _ = submitted(TRUE + "--shell_args a --num_container 4")
    assert spec.max_workers == 1
    assert "Did you mean --num_containers?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("", 255, "give one of"),
        ("--jar a.jar", 255, "give one of"),
        (TRUE + "--shell_script a.sh", 255, "give one of"),
        (TRUE + "--num_containers 0", 255, "1 or more"),
        (TRUE + "--num_containers four", 255, "whole number"),
        (TRUE + "--master_memory 1g", 255, "whole number"),
        (TRUE + "--timeout 1.5", 255, "whole number"),
        (TRUE + "--container_resources vcores", 255, "a list like"),
        (TRUE + "--num_container 4", 1, "Did you mean --num_containers?"),
        (TRUE + "extra", 1, "--shell_args"),
        (TRUE + "--queue", 1, "--queue needs a value"),
        (TRUE + "--queue --debug", 1, "--queue needs a value"),
        (TRUE + "--container_memory 0", 1, "above 0"),
        (TRUE + "--master_vcores 0", 1, "above 0"),
        (TRUE + "--container_resources fpga=1", 1, "not fpga"),
        (TRUE + "--container_retry_policy 3", 1, "0, 1 or 2"),
        (TRUE + "--node_label_expression 'a&&b'", 1, "one label"),
        (TRUE + "--num_containers 99999", 1, "at most 10000"),
        (TRUE + "--localize_files absent", 1, "not a file"),
        ("--shell_script absent.sh", 1, "cannot read"),
    ],
)
def test_a_wrong_command_line_has_distributedshells_exit_code(capsys, line, code, cause):
    assert dshell.main(shlex.split(line)) == code
    errors = capsys.readouterr().err
    assert cause in errors.splitlines()[-1]
    assert ("Usage:" in errors) == (code == 255)


@pytest.mark.parametrize("flag", ["--help", "-help", "-h"])
def test_help(capsys, flag):
    assert dshell.main([flag]) == 0
    assert "--shell_command" in capsys.readouterr().out
