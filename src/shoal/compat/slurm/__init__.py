"""Slurm's commands, as a translation: each parses its options, calls the client, and prints.

A command, in `commands/`, reports a failure by raising a ShoalError, which `cli/slurm.py` prints as
`sbatch: error: ...` before it exits with 1.
"""

COMMANDS = ("sbatch", "srun", "salloc", "squeue", "sacct", "scancel", "scontrol", "sinfo")
# Tools read this from `--version` to choose the options that they pass.
VERSION = "slurm 23.02.0"
