"""Using a shared cluster from Python."""

from shoal.client.client import Client

__all__ = ["Client"]
