"""Who gets which room. No I/O, no clock and no threads: time arrives as an argument."""

from shoal.scheduler.core import Scheduler
from shoal.scheduler.model import Allocation, Request, Victim
from shoal.scheduler.policy import Policy

__all__ = ["Allocation", "Policy", "Request", "Scheduler", "Victim"]
