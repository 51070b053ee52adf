"""Taking room back from those who borrowed it."""

from shoal.scheduler.preemption.preemptor import Preemptor

__all__ = ["Preemptor"]
