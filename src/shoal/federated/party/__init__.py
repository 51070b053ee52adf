"""The client side of the federated protocol, which `FederatedCommunicator` is built on."""
