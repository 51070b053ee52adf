"""The scheduler, which decides which jobs get which nodes' resources.

It has no I/O, clock or threads: the caller passes in the time.
"""

from shoal.scheduler.core import Scheduler
from shoal.scheduler.model import Allocation, Request, Turn, Victim
from shoal.scheduler.policy import Policy

__all__ = ["Allocation", "Policy", "Request", "Scheduler", "Turn", "Victim"]
