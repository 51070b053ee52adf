"""The soak's Python workers: `python compute.py NAME`.

Each takes steps until the soak lets it finish, and notes how many it took and its state's digest.
Outside a job it prints the digest after every step, which is what the jobs are compared with.
"""

import hashlib
import os
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np

import shoal

MOST_STEPS = 600
IS_JOB = "SHOAL_JOB_ID" in os.environ
_PAUSE = 0.2


def note(what, *details):
    me = [os.environ[f"SHOAL_{name}"] for name in ("JOB_ID", "WORKER", "RESTARTS")]
    with Path(os.environ["SOAK"], "journal").open("a") as journal:
        journal.write(" ".join(map(str, [what, *me, os.getpid(), *details])) + "\n")


def digest(*arrays):
    return hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in arrays)).hexdigest()


@cache
def note_ready():
    note("ready", "worker")


def may_finish():
    return IS_JOB and os.path.exists(os.environ["SOAK_GO"])


def dawdle(seconds):
    """Spend time inside a step, so that this is where most faults find the worker."""
    if IS_JOB:
        note_ready()
        time.sleep(seconds)


def stepped(steps, *state):
    print(steps, "steps" if IS_JOB else digest(*state), flush=True)


def iterate():
    size, partitions = 20_000, 5

    def load(partition):
        rng = np.random.default_rng(partition)  # such magnitudes that the order of sums shows
        return (rng.standard_normal(size) * 10.0 ** rng.integers(-3, 4, size)).astype(np.float32)

    def gradient(state, data):
        dawdle(_PAUSE / 2)
        noise = shoal.current().rng.random(size, np.float32)
        return {"gradient": data * np.cos(state["weights"]) + noise, "votes": int(may_finish())}

    def update(state, total):
        weights = state["weights"] - np.float32(0.01) * total["gradient"]
        state = {"weights": weights, "steps": state["steps"] + 1}
        stepped(state["steps"], weights)
        return shoal.Done(state) if total["votes"] else state

    state = shoal.iterate(
        {"weights": np.zeros(size, np.float32), "steps": 0},
        load=load,
        map=gradient,
        update=update,
        partitions=partitions,
        iterations=MOST_STEPS,
        checkpoint_every=1,
    ).state
    return state["steps"], digest(state["weights"])


def run():
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    import shoal.torch

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 1))
    loader = DataLoader(TensorDataset(torch.randn(60, 8), torch.randn(60, 1)), 5, shuffle=True)
    count = {"steps": 0}
    state = {"model": model, "count": count}
    with shoal.torch.Run(state, partitions=4, checkpoint_every=1) as training:
        for step in training.steps(loader, epochs=MOST_STEPS // 3):
            for x, y in step:
                dawdle(_PAUSE / 2)
                loss = nn.functional.mse_loss(model(x), y)
                loss.backward()
                step.log(loss=loss)
            # By hand, since torch.optim would double the time that each start takes.
            for parameter in model.parameters():
                parameter.data -= 0.02 * parameter.grad
            model.zero_grad()
            count["steps"] += 1
            stepped(count["steps"], *model.state_dict().values())
            if training.map(lambda _: may_finish(), [0])[0]:
                break
    return count["steps"], digest(*model.state_dict().values())


def gang(heeds_notice=False):
    """Allreduce in a loop. With `heeds_notice`, save on a notice and go on from that save."""
    world = shoal.world()
    save = Path(os.environ.get("SOAK_GO", "") + ".npy")
    has_save = world.rank == 0 and save.exists()
    steps, value = world.allreduce(np.load(save) if has_save else np.zeros(2, np.int64))
    attempt = int(os.environ.get("SHOAL_RESTARTS", 0))
    (run_number,) = world.allreduce(np.array([attempt if world.rank == 0 else 0]))
    while steps < MOST_STEPS:
        dawdle(_PAUSE)
        shares = np.arange(40_000) + value
        shares[np.arange(shares.size) % world.size != world.rank] = 0
        total = world.allreduce(np.append(shares, may_finish()))
        steps, value = steps + 1, total[:-1].sum() % 1_000_003
        stepped(steps, value)
        if total[-1]:
            break
        if heeds_notice and shoal.should_stop():
            note("told", run_number, steps)
            if world.rank == 0:
                np.save(draft := save.with_suffix(f".{os.getpid()}.npy"), [steps, value])
                draft.replace(save)
            shoal.requeue()
    return steps, digest(value)


def notice():
    return gang(heeds_notice=True)


if __name__ == "__main__":
    outcome = {"iterate": iterate, "run": run, "gang": gang, "notice": notice}[sys.argv[1]]()
    if IS_JOB:
        note("result", *outcome)
        note("end")
