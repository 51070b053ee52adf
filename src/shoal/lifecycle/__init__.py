"""The state machine of jobs and their workers, from submission to the end.

It does no I/O: events and the time go in, and effects (records to store, workers to start or stop)
come out. `Cluster` is the entry point. `workers.py` has one worker's transitions, `jobs.py` the
job's, and `generations.py` decides which workers train together.
"""

from shoal.lifecycle.cluster import Cluster
from shoal.lifecycle.effects import (
    Action,
    AdoptWorker,
    Effects,
    Settings,
    SignalWorker,
    StartWorker,
    StopWorker,
    WarnWorker,
)
from shoal.lifecycle.state import Job, Worker
from shoal.lifecycle.usage import Charge, Reading

__all__ = [
    "Action",
    "AdoptWorker",
    "Charge",
    "Cluster",
    "Effects",
    "Job",
    "Reading",
    "Settings",
    "SignalWorker",
    "StartWorker",
    "StopWorker",
    "WarnWorker",
    "Worker",
]
