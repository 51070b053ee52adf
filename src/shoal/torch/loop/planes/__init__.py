"""The means by which buckets of gradients move between workers."""

from shoal.torch.loop.planes.base import Plane
from shoal.torch.loop.planes.choice import plane_for
from shoal.torch.loop.planes.host import HostPlane

__all__ = ["HostPlane", "Plane", "plane_for"]
