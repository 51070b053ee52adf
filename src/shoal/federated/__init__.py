"""Collectives among organisations, through a server that speaks XGBoost's federated protocol.

The server, from the bottom up: `wire` is the protocol; `calls` checks requests; `rounds` matches
them; `combining` makes the reply; `exchange` is where threads wait; `server` is gRPC's side.
"""

from shoal.federated.communicator import FederatedCommunicator
from shoal.federated.server import FederatedServer

__all__ = ["FederatedCommunicator", "FederatedServer"]
