"""Every released command still takes the flags and arguments that it did."""

import json

import pytest
from formats.released import HERE, losses

from shoal.cli.app import app
from shoal.compat.dshell.flags import Flags
from shoal.errors import InvalidArgument


def commands(command, name="shoal"):
    """For each command, what each of its flags takes, and its arguments by position."""
    options = [p for p in command.params if p.param_type_name == "option"]
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    taken = {
        flag: "nothing" if option.is_flag else "values" if option.multiple else "a value"
        for option in options
        for flag in [*option.opts, *option.secondary_opts]
    }
    for position, argument in enumerate(arguments):
        taken[f"argument {position}"] = "a value" if argument.nargs == 1 else "values"
    found = {name: taken}
    for word, child in getattr(command, "commands", {}).items():
        found |= commands(child, f"{name} {word}")
    return found


@pytest.mark.parametrize("path", sorted(HERE.glob("flags-*.json")), ids=lambda path: path.stem)
def test_the_commands_and_their_flags(path):
    released = json.loads(path.read_text())
    assert losses(released, commands(app)) == []


def test_the_flags_of_dshell():
    for line in (HERE / "dshell-flags-1.txt").read_text().splitlines():
        Flags(line.split())
    with pytest.raises(InvalidArgument):
        Flags(["--no_such_flag", "1"])
