"""What the scripts that heed a notice share: their rows, their journal, and their stops.

In a job a script runs until a step in STOPS, and dawdles there until the test has preempted it.
"""

import json
import os
import signal
import time
from pathlib import Path

import torch

import shoal

STOPS = (2, 5, 7)


def rows(count):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(count, 4, generator=generator)
    return [{"row": row, "x": x, "labels": x.sum(0, keepdim=True)} for row, x in enumerate(inputs)]


def network():
    layers = (torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
    return torch.nn.Sequential(*layers)


def record(folder, kind, value):
    with Path(folder, f"{kind}-{os.environ.get('RANK', 0)}.jsonl").open("a") as journal:
        print(json.dumps(value), file=journal)


def recorded(folder, kind, rank=0):
    return list(map(json.loads, Path(folder, f"{kind}-{rank}.jsonl").read_text().splitlines()))


def record_weights(folder, parameters):
    record(folder, "weights", [parameter.tolist() for parameter in parameters])


def await_notice(folder, step):
    """Hold a step in STOPS of the folder "disturbed", once, until the notice has come."""
    mark = Path(folder, f"at-{step}-{os.environ['RANK']}")
    if Path(folder).name == "disturbed" and step in STOPS and not mark.exists():
        mark.touch()
        while not shoal.should_stop():
            time.sleep(0.02)


def die_if_asked(folder):
    """Kill the second rank, once, if the test has asked for that."""
    if os.environ.get("RANK") == "1" and (order := Path(folder, "die")).exists():
        order.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
