"""The text of `--help`, and the errors of a wrong command line."""

import pytest

from shoal.cli.app import app, run


def subcommands(command, words=()):
    yield words, command
    for name, child in getattr(command, "commands", {}).items():
        yield from subcommands(child, (*words, name))


def test_the_help_describes_every_flag_argument_and_subcommand_in_full(capsys):
    for words, command in subcommands(app):
        assert run([*words, "--help"]) == 0
        shown = "".join(capsys.readouterr().out.split())
        assert "Usage:" in shown, words
        texts = [child.help for child in getattr(command, "commands", {}).values()]
        texts += [getattr(p, "description", None) or getattr(p, "help", "") for p in command.params]
        assert [text for text in texts if "".join((text or "").split()) not in shown] == [], words


@pytest.mark.parametrize("words", [[], ["tokens"], ["federated"]])
def test_a_missing_subcommand_prints_the_help(capsys, words):
    assert run(words) == 2
    assert "Commands:" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("jobz", "No such command 'jobz'"),
        ("jobs --js", "No such option"),
        ("jobs --json=1", "does not take a value"),
        ("status", "Missing argument 'JOB'"),
        ("status 1 2", "extra argument"),
        ("submit --gpus 2.5 true", "Invalid value for '--gpus'"),
        ("up --port 65536.0", "65536 is not in the range"),
        ("federated certs here", "Missing option '--parties'"),
    ],
)
def test_a_wrong_command_line_gets_one_line(capsys, line, cause):
    assert run(line.split()) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert error.startswith("shoal: ")
    assert cause in error
