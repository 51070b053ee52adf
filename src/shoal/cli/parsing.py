"""The Click classes and decorators from which every subcommand is made, and their `--help`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


class _Integer(click.types.IntParamType):
    """A whole number, which may be written as 2.0, as by a script that computes with floats."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        value = re.sub(r"\.0+\s*$", "", str(value))
        return super().convert(value, param, ctx)


class IntegerRange(_Integer, click.IntRange):
    """A whole number between two bounds."""


INTEGER = _Integer()
PATH = click.Path(path_type=Path)
PORT = IntegerRange(0, 65535)


class _Argument(click.Argument):
    """A positional argument with a description, which older releases of Click do not take."""

    def __init__(self, names: list[str], *, description: str, **settings: Any) -> None:
        super().__init__(names, **settings)
        self.description = description


class Command(click.Command):
    """A command whose help describes its arguments."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        arguments = [each for each in self.params if isinstance(each, _Argument)]
        if rows := [(str(a.metavar), a.description) for a in arguments if a.description]:
            with formatter.section("Arguments"):
                formatter.write_dl(rows)
        super().format_options(ctx, formatter)


class Group(click.Group):
    """A command with subcommands, which its help lists in their order, with whole summaries."""

    command_class = Command

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def sections(self) -> dict[str, list[str]]:
        """Return the names of the subcommands, by the heading under which the help lists them."""
        return {"Commands": list(self.commands)}

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, names in self.sections().items():
            with formatter.section(heading):
                formatter.write_dl([(name, self.commands[name].help or "") for name in names])


def command(name: str | None = None, **settings: Any) -> Callable[[Callable[..., None]], Command]:
    """Return a decorator that makes a function a command, with its docstring as the help."""
    return click.command(name, cls=Command, **settings)


def group(name: str | None = None, **settings: Any) -> Callable[[Callable[..., None]], Group]:
    """Return a decorator that makes a function a command with subcommands."""
    return click.group(name, cls=Group, **settings)


def argument(name: str, metavar: str, help: str = "", **settings: Any) -> Decorator:
    """Return a decorator that adds a positional argument. Other keywords are Click's."""
    return click.argument(name, cls=_Argument, metavar=metavar, description=help, **settings)


def flag(names: str, metavar: str | None, help: str, **settings: Any) -> Decorator:
    """Return a decorator that adds a flag with a value. Other keywords are Click's.

    `names` has its spellings and, if it differs, the function's parameter: "-n --workers count".
    """
    return click.option(*names.split(), metavar=metavar, help=help, **settings)


def switch(names: str, help: str, **settings: Any) -> Decorator:
    """Return a decorator that adds a flag without a value."""
    return flag(names, None, help, is_flag=True, **settings)
