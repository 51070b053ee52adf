"""What `srun` and `salloc` are made of: a job's allocation, and the steps that run in it."""
