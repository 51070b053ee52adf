"""Replaying a trace of jobs through the real scheduler and lifecycle, on a virtual clock."""
