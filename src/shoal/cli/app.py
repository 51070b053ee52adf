"""The list of commands."""

from typing import Annotated

import typer

from shoal.cli import run

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)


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


# Everything from the command's first word on belongs to the command, even without `--`.
_TAKES_A_COMMAND = {"allow_interspersed_args": False}

app.command(context_settings=_TAKES_A_COMMAND)(run.run)
