"""The messages between the controller, agents, workers and clients, and how they travel."""
