"""Submitting a job: from its options to a `JobSpec`, and shipping its directory."""
