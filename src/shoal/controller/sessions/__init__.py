"""The controller's connections to node agents and workers, and their liveness."""
