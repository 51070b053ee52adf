"""Slurm's notations, which all commands share: command lines, values, host lists and job ids."""
