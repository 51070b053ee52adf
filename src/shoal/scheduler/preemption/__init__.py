"""Preemption: choosing the running workers to stop so that pending jobs can start."""

from shoal.scheduler.preemption.preemptor import Preemptor

__all__ = ["Preemptor"]
