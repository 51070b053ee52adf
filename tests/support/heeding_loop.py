"""A plain loop under DDP or FSDP2 that heeds the notice: `heeding_loop ddp|fsdp FOLDER...`."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import heeding
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import shoal


def save_ddp(folder, model, optimizer, step):
    if dist.get_rank() == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, folder / "partial")
        (folder / "partial").replace(folder / "last.pt")


def load_ddp(folder, model, optimizer):
    if not (folder / "last.pt").exists():
        return 0
    state = torch.load(folder / "last.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state["step"]


def save_fsdp(folder, model, optimizer, step):
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / str(step))


def load_fsdp(folder, model, optimizer):
    step = max((int(file.parent.name) for file in folder.glob("*/.metadata")), default=0)
    if step:
        weights, moments = get_state_dict(model, optimizer)
        dcp.load(
            state := {"model": weights, "optimizer": moments}, checkpoint_id=folder / str(step)
        )
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    return step


def train(kind, folder):
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(heeding.network())
        save, load = save_ddp, load_ddp
    else:
        model = fully_shard(heeding.network(), mesh=dist.init_device_mesh("cpu", (2,)))
        save, load = save_fsdp, load_fsdp
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    rows = heeding.rows(20)
    for step in range(load(folder, model, optimizer), 10):
        heeding.await_notice(folder, step + 1)
        row = rows[2 * step + dist.get_rank()]
        torch.manual_seed(row["row"])
        heeding.record(folder, "rows", [row["row"]])
        torch.nn.functional.mse_loss(model(row["x"]), row["labels"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if shoal.should_stop():
            save(folder, model, optimizer, step + 1)
            shoal.requeue()
    whole = [part.full_tensor() if kind == "fsdp" else part for part in model.parameters()]
    heeding.record_weights(folder, whole)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name in sys.argv[2:]:
        train(sys.argv[1], Path(name))
    dist.destroy_process_group()
