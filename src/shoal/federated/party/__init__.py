"""What `FederatedCommunicator` is made of."""
