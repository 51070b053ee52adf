"""`shoal slurm`: installing Slurm's commands, and explaining a batch script."""

import os
import shlex
from pathlib import Path

from shoal.cli.parsing import PATH, argument, group
from shoal.compat.slurm import COMMANDS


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
