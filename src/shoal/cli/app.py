"""The Typer application, on which every subcommand of `shoal` is registered."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from shoal.cli.commands import cluster, federated, history, jobs, run, simulate, up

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


# Flags after the first word of the job's command belong to that command, even without `--`.
_TAKES_A_COMMAND = {"allow_interspersed_args": False}

app.command(context_settings=_TAKES_A_COMMAND)(run.run)
app.command(context_settings=_TAKES_A_COMMAND)(jobs.submit)
for command in (jobs.jobs, jobs.status, jobs.why, jobs.events, jobs.logs, jobs.wait, jobs.cancel):
    app.command()(command)
app.command()(jobs.signal)
for subcommand in (
    up.up,
    up.reload,
    cluster.queues,
    history.usage,
    history.export,
    simulate.simulate,
):
    app.command(rich_help_panel="The cluster")(subcommand)
app.add_typer(cluster.nodes, name="nodes", rich_help_panel="The cluster")
app.add_typer(cluster.tokens, name="tokens", rich_help_panel="The cluster")
app.add_typer(federated.commands, name="federated")


@app.command(
    add_help_option=False,
    context_settings={"ignore_unknown_options": True, "allow_extra_args": True},
)
def dshell(context: typer.Context) -> None:
    """Run a shell command in containers, with the flags of YARN's DistributedShell."""
    from shoal.cli.commands.dshell import main

    raise typer.Exit(main(context.args))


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


for group in (app, *(each.typer_instance for each in app.registered_groups)):
    assert group is not None
    group.info.cls = _Group
    for registered in group.registered_commands:
        registered.cls = _Command
