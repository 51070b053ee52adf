"""What `squeue`, `sacct`, `sinfo` and `scontrol show` print: their rows, fields and layouts."""
