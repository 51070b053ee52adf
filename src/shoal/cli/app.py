"""The `shoal` command, which loads each of its subcommands when it is asked for."""

import os
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from typing import Any

import click
from click.exceptions import Exit, NoArgsIsHelpError

from shoal.cli.commands import SECTIONS
from shoal.cli.parsing import Decorator, Group, switch
from shoal.cli.terminal import say

_MODULES = {name: module for section in SECTIONS.values() for name, module in section.items()}


class _Subcommands(Mapping[str, click.Command]):
    """The subcommands by name, each imported on its first use."""

    def __getitem__(self, name: str) -> Any:
        module = import_module(f"shoal.cli.commands.{_MODULES[name]}")
        return getattr(module, name.replace("-", "_"))

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULES)

    def __len__(self) -> int:
        return len(_MODULES)


class _Root(Group):
    def sections(self) -> dict[str, list[str]]:
        return {heading: list(section) for heading, section in SECTIONS.items()}


def _action(name: str, help: str, act: Callable[[], None]) -> Decorator:
    """Return a decorator that adds a switch which calls `act` in place of any subcommand."""

    def callback(context: click.Context, _: click.Parameter, is_given: bool) -> None:
        if is_given and not context.resilient_parsing:
            act()
            raise Exit

    return switch(name, help, callback=callback, expose_value=False)


def _print_version() -> None:
    from importlib.metadata import version

    print(f"shoal {version('shoal')}")


def _completion() -> Any:
    return import_module("shoal.cli.completion")


@click.group("shoal", cls=_Root, commands=_Subcommands())
@_action("--version", "Print the version.", _print_version)
@_action(
    "--install-completion",
    "Install completion for the current shell.",
    lambda: _completion().install(),
)
@_action(
    "--show-completion",
    "Show completion for the current shell, to copy it or customize the installation.",
    lambda: _completion().show(),
)
def app() -> None:
    """Share machines for machine learning. A crash or a preemption costs no finished work."""


def run(arguments: list[str]) -> int:
    """Run a command line, and return its exit code.

    Click's own `main` would report Ctrl-C and a closed pipe in its own way.
    """
    if request := os.environ.get("_SHOAL_COMPLETE"):
        return int(_completion().answer(app, request))
    try:
        with app.make_context("shoal", arguments) as context:
            app.invoke(context)
    except Exit as ended:
        return ended.exit_code
    except NoArgsIsHelpError as error:
        print(error.format_message())
        return error.exit_code
    except click.UsageError as error:
        say(error.format_message())
        return error.exit_code
    return 0
