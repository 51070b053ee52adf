"""The Python client of a shared cluster."""

from shoal.client.client import Client

__all__ = ["Client"]
