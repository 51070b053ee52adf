"""`shoal slurm`: installing Slurm's commands, and explaining a batch script."""

import os
import shlex
import sys
from pathlib import Path

from shoal.cli.common import JSON, print_json
from shoal.cli.parsing import PATH, argument, group
from shoal.cli.terminal import escape_controls, say
from shoal.compat.slurm import COMMANDS
from shoal.errors import InvalidArgument


@group()
def slurm() -> None:
    """Use sbatch, srun, squeue and Slurm's other commands."""


@slurm.command()
@argument("directory", "DIR", "A directory for your PATH, such as ~/.local/bin.", type=PATH)
def install(directory: Path) -> None:
    """Write Slurm's commands into a directory."""
    from shutil import which

    from shoal.compat.slurm.install import install

    directory = directory.expanduser().absolute()
    install(directory)
    print(f"Wrote {' '.join(COMMANDS)} into {directory}.")
    found = which("sbatch")
    if not found or not os.path.samefile(found, directory / "sbatch"):
        print(f'To use them: export PATH={shlex.quote(str(directory))}:"$PATH"')


@slurm.command()
@argument("path", "SCRIPT", "A batch script, or - for stdin.")
@JSON
def explain(path: str, as_json: bool) -> None:
    """Show what a batch script asks for. It needs no cluster."""
    from shoal.compat.slurm.submit import script
    from shoal.compat.slurm.submit.explain import as_lines, explain

    try:
        text = script.read_stream(sys.stdin.buffer) if path == "-" else script.read_file(path)
        asked = explain(text)
    except InvalidArgument as error:
        if as_json:
            print_json({"refused": str(error)})
        raise InvalidArgument(f"sbatch would refuse {path}: {error}") from None
    for warning in asked.warnings:
        say(f"warning: {warning}")
    if as_json:
        print_json(asked)
    else:
        print(*map(escape_controls, as_lines(asked)), sep="\n")
