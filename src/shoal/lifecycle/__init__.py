"""What becomes of a job and its workers. Pure: facts and the time go in, and effects come out.

`Cluster` takes the facts. `workers.py` has what happens to one worker, `jobs.py` what follows for
its job, and `generations.py` who takes part in the job's `iterate`.
"""

from shoal.lifecycle.cluster import Cluster
from shoal.lifecycle.effects import Action, AdoptWorker, Effects, Settings, StartWorker, StopWorker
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
    "StartWorker",
    "StopWorker",
    "Worker",
]
