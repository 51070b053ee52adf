"""Elastic training: membership, recovery and the iteration loop."""
