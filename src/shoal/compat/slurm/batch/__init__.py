"""A job on its nodes: what is stored for it, its launcher, and its variables, files and hosts."""
