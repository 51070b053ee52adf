"""Measuring the CPU time, memory and GPUs that a node's workers really use."""
