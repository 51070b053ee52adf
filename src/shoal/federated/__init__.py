"""Collectives among organisations, through a server that speaks XGBoost's federated protocol.

Each organisation is a party with one rank, and a round is one request from every party. `wire`
defines the protocol, `party_requests` validates requests, `rounds` groups them, `combining`
computes the reply, `coordinator` holds the calls, `server` authorises them, and `call_loop` runs
gRPC. `party` is the client side.
"""

from shoal.federated.communicator import FederatedCommunicator
from shoal.federated.server import FederatedServer

__all__ = ["FederatedCommunicator", "FederatedServer"]
