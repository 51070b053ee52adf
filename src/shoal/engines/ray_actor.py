"""The node agent's Ray actor class, under the module name that release 0.1.0 gave to Ray.

A detached actor outlives an upgrade. To call it, Ray imports its class and the methods `__init__`,
`serve` and `_live` from this module. If one is missing, Ray rejects the arguments of every call.
"""

from shoal.engines.ray.actor import NodeActor

__all__ = ["NodeActor"]
