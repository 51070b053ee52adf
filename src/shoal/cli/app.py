"""The Typer application, which loads each subcommand of `shoal` when it is asked for."""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from shoal.cli.commands import SUBCOMMANDS


def _without_switch_types(parameters: list[Any]) -> list[Any]:
    """Return `parameters`, changed so that the help shows no type after a flag without a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_switch_types(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_switch_types(super().get_params(ctx))


@cache
def _load(name: str) -> Any:
    """Import a subcommand's module, and return the command that Typer makes of it."""
    module, attribute, settings = SUBCOMMANDS[name]
    defined = getattr(import_module(f"shoal.cli.commands.{module}"), attribute)
    parent = typer.Typer()
    if isinstance(defined, typer.Typer):
        for registered in defined.registered_commands:
            registered.cls = _Command
        parent.add_typer(defined, name=name, cls=_Group, **settings)
    else:
        parent.command(name, cls=_Command, **settings)(defined)
    return typer.main.get_group(parent).commands[name]


class _Subcommands(Mapping[str, Any]):
    """The subcommands by name, each loaded on its first use."""

    def __getitem__(self, name: str) -> Any:
        return _load(name)

    def __iter__(self) -> Iterator[str]:
        return iter(SUBCOMMANDS)

    def __len__(self) -> int:
        return len(SUBCOMMANDS)


class _Root(_Group):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands: Any = _Subcommands()


app = typer.Typer(cls=_Root, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"shoal {version('shoal')}")
        raise typer.Exit


@app.callback()
def shoal(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Share machines for machine learning. A crash or a preemption costs no finished work."""
