"""Collective operations over shared memory and TCP, among ranks that are told who their peers are.

From the bottom up: `connecting` turns endpoints into one link per peer; a `Mesh` holds the links;
`agreement` and `bulk` are the algorithms; a `Communicator` checks arguments and chooses among them.
"""

from shoal.collective.communicator import Communicator
from shoal.collective.transport.interrupt import Interrupt
from shoal.collective.transport.listener import Endpoint, Listener
from shoal.collective.transport.mesh import Mesh
from shoal.collective.transport.rendezvous import connect

__all__ = ["Communicator", "Endpoint", "Interrupt", "Listener", "Mesh", "connect"]
