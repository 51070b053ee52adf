"""What the controller keeps on disk: the job database, checkpoints and bundles."""
