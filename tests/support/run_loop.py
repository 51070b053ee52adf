"""A `shoal.torch.Run` script for fault injection: `python run_loop.py SETTINGS_JSON`.

It uses the faults and the journal of `trainer.py`. Its loop has all that could make workers differ:
shuffling, dropout, buffers, two passes, a skipped update, an evaluation and early stopping.
"""

import copy
import json
import random
import sys
import time
from collections import Counter
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import shoal.torch

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from support import trainer
from support.torch_trainer import digest

PARTITIONS = 4
STEPS_IN_EPOCH = 3  # of 4, 4 and 2 batches


class Rows(Dataset):
    """Rows with a random augmentation."""

    def __init__(self, count):
        self.x = torch.randn(count, 8, generator=torch.Generator().manual_seed(count))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        noise = 0.1 * torch.randn(8) + 0.1 * random.random()
        return self.x[row] + noise, self.x[row, :3].argmax()


def watch_exchanges(position):
    """Add fault points at each message, early bucket, barrier of an exchange, and checkpoint."""
    from shoal.collective import Mesh
    from shoal.torch.loop.overlap import Overlap
    from shoal.training.checkpoint.of_job import JobCheckpoints
    from shoal.training.elastic import membership
    from shoal.training.worker_group import WorkerGroup

    all_gather, send, save = WorkerGroup.all_gather, Mesh.send_message, JobCheckpoints.save
    sync, send_bucket = membership.sync_state, Overlap._send_bucket

    def watched_gather(group, topic, payload=b""):
        position["in_barrier"] = topic.startswith("has the result")
        if position["in_barrier"]:
            trainer.fault_point("barrier", **position)
        try:
            return all_gather(group, topic, payload)
        finally:
            position["in_barrier"] = False

    def watched_send(mesh, peer, data):
        send(mesh, peer, data)
        trainer.fault_point("sync" if position.get("in_sync") else "message", **position)
        if position.get("in_barrier") and mesh.rank == 0:  # one peer leaves it, and others cannot
            trainer.fault_point("release", **position)

    def watched_bucket(overlap, bucket):
        send_bucket(overlap, bucket)
        trainer.record("bucket", **position)
        trainer.fault_point("bucket", **position)

    def watched_sync(*arguments):
        position["in_sync"] = True
        try:
            return sync(*arguments)
        finally:
            position["in_sync"] = False

    def watched_save(checkpoints, snapshot):
        trainer.fault_point("checkpoint", late=snapshot.version.rounds > 9)
        save(checkpoints, snapshot)
        trainer.record("saved", steps=snapshot.version.rounds)

    WorkerGroup.all_gather, Mesh.send_message = watched_gather, watched_send
    JobCheckpoints.save, membership.sync_state = watched_save, watched_sync
    Overlap._send_bucket = watched_bucket


def run(settings, *, is_watched=False):
    """Train. Return the outcome, which must be equal in all workers, and whether this one leads."""
    record, fault_point = (
        (trainer.record, trainer.fault_point) if is_watched else [lambda *_, **__: None] * 2
    )
    position = {}
    if is_watched:
        watch_exchanges(position)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 3))
    critic, ema = nn.Linear(3, 1), copy.deepcopy(model)
    optimizers = [torch.optim.Adam(m.parameters(), lr=0.02) for m in (model, critic)]
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizers[0], patience=0)
    scaler, noise = torch.GradScaler("cpu", growth_interval=3), torch.Generator().manual_seed(1)
    history, best = [], {"loss": float("inf")}
    model[3].bias.requires_grad_(False)
    state = {"model": model, "critic": critic, "ema": ema, "optimizers": optimizers}
    state |= {
        "plateau": plateau,
        "scaler": scaler,
        "noise": noise,
        "history": history,
        "best": best,
    }
    loader = DataLoader(Rows(50), batch_size=5, shuffle=True)

    def validation_loss(batch):
        record("validation", **position)
        fault_point("map", **position)
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    options = settings.get("options", {})
    with shoal.torch.Run(state, partitions=PARTITIONS, **options) as training:
        for step in training.steps(loader, epochs=settings.get("epochs")):
            position |= {"step": step.number, "part": 0}
            optimizers[1].param_groups[0]["lr"] *= 0.99
            if step.number == 2:
                model[3].bias.requires_grad_(True)
            for x, y in step:
                record("batch", partition=shoal.current().partition, **position)
                x = x + 0.1 * torch.randn(x.shape, generator=noise)
                loss = nn.functional.cross_entropy(model(x), y)
                scaler.scale(loss).backward()
                fault_point("batch", **position)
                step.log(loss=loss)
                if settings.get("slow_worker") == trainer.WORKER:
                    time.sleep(0.5)
            record("update", step=step.number)
            fault_point("update", **position)
            if step.number != 4:
                scaler.step(optimizers[0])
                scaler.update()
            position["part"] = 1
            for x, _ in step:
                record("batch", partition=shoal.current().partition, **position)
                critic(model(x).detach()).square().mean().backward()
                critic(torch.randn(5, 3)).mean().backward()
                fault_point("batch", **position)
            optimizers[1].step()
            for average, parameter in zip(ema.parameters(), model.parameters(), strict=True):
                average.data.lerp_(parameter.data, 0.1 * random.random())
            history.append(step.metrics["loss"])
            if step.ends_epoch:
                position["part"] = 2
                held_out = float(sum(training.map(validation_loss, DataLoader(Rows(28), 4))))
                plateau.step(held_out)
                best["loss"] = min(best["loss"], held_out)
            if is_watched:
                time.sleep(settings.get("pause", 0))
            if step.number == settings.get("stop_at"):
                break
            if settings.get("until_told") and training.map(lambda _: is_told(), [0])[0]:
                break
    holders = model, critic, ema, *optimizers, plateau, scaler
    return {"history": history, "best": best, "digest": digest(*holders)}, training.is_leader


def check_outcome(directory):
    """Assert that every worker ended as a single process does, and return their results."""
    results = trainer.read_journal(directory, "result")
    expected, _ = run({"stop_at": len(results[0]["outcome"]["history"]) - 1})
    assert all(result["outcome"] == expected for result in results)
    assert sum(result["leader"] for result in results) == 1
    updates = trainer.read_journal(directory, "update")
    assert max(Counter((e["worker"], e["attempt"], e["step"]) for e in updates).values()) == 1
    return results


def is_told():
    return Path("enough").exists()


if __name__ == "__main__":
    trainer.SETTINGS.update(json.loads(sys.argv[1]))
    outcome, is_leader = run(trainer.SETTINGS, is_watched=True)
    trainer.record("result", outcome=outcome, leader=is_leader)
