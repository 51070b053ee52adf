"""YARN's DistributedShell, translated into an independent job."""
