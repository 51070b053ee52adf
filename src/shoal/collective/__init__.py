"""Collective operations over shared memory and TCP, among ranks that know each other's addresses.

In `transport`, `connect` turns endpoints into a `Mesh`, which has one connection per peer.
`algorithms` runs collectives on a mesh. A `Communicator` checks arguments and calls those.
"""

from shoal.collective.communicator import Communicator
from shoal.collective.transport.interrupt import Interrupt
from shoal.collective.transport.listener import Endpoint, Listener
from shoal.collective.transport.mesh import Mesh
from shoal.collective.transport.rendezvous import connect

__all__ = ["Communicator", "Endpoint", "Interrupt", "Listener", "Mesh", "connect"]
