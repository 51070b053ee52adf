"""The text of `--help`."""

import typer
from typer.testing import CliRunner

from shoal.cli.app import app


def subcommands(command, words=()):
    yield words
    for name, child in getattr(command, "commands", {}).items():
        yield from subcommands(child, (*words, name))


def test_no_switch_is_shown_with_a_type():
    for words in subcommands(typer.main.get_command(app)):
        shown = CliRunner().invoke(app, [*words, "--help"]).output
        assert "usage" in shown.lower(), words
        assert "<bool" not in shown.lower(), words
