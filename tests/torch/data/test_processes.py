"""Loader processes: what they are given, how they fail, and that they end with their worker."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress
from itertools import count

import psutil
import pytest
from support.cli import clean_environment, shoal_run, wait_until
from torch.utils.data import DataLoader, Dataset, get_worker_info

from shoal.torch import Run
from shoal.torch.data.sources import batches_of


class Rows(Dataset):
    """Rows that need `worker_init_fn`, and note in a folder that they were read."""

    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 100

    def __getitem__(self, row):
        with (self.folder / "read").open("a") as file:
            file.write(f"{row} ")
        if row == 4:
            raise ValueError("row 4 is bad")
        if row == 99:
            wait_until((self.folder / "released").exists)
        return row + self.offset

    def read(self):
        return sorted(map(int, (self.folder / "read").read_text().split()))


def set_offset(_):
    get_worker_info().dataset.offset = 1000


def test_only_expected_batches_are_made_ahead_and_an_error_waits_for_its_batch(tmp_path):
    rows, before = Rows(tmp_path), set(multiprocessing.active_children())
    loader = DataLoader(rows, None, num_workers=2, worker_init_fn=set_offset)
    with closing(batches_of(loader, 0)) as source:
        source.expect((0, index) for index in count(0, 2))
        assert source.get(0, 0) == 1000
        wait_until(lambda: rows.read() == [0, 2, 4, 6, 8])
        assert source.get(0, 2) == 1002
        with pytest.raises(ValueError, match="row 4 is bad"):
            source.get(0, 4)
        assert [source.get(0, index) for index in (6, 8, 10)] == [1006, 1008, 1010]
        for _ in range(20):  # batches out of turn must not make it run ahead without end
            assert source.get(0, 1) == 1001
    assert set(multiprocessing.active_children()) == before
    assert max(rows.read()) <= 30
    assert all(rows.read().count(row) == 1 for row in range(0, 12, 2))


@pytest.mark.long  # torch waits 10 s for the stuck process
def test_the_loaders_timeout_holds(tmp_path):
    loader = DataLoader(Rows(tmp_path), None, num_workers=1, timeout=0.2)
    with closing(batches_of(loader, 0)) as source, pytest.raises(RuntimeError, match="timed out"):
        source.get(0, 99)


def test_a_loader_process_that_dies_is_an_error():
    loader = DataLoader(range(4), num_workers=1, collate_fn=lambda _: os._exit(3))
    with Run({}) as run, pytest.raises(RuntimeError, match="exited unexpectedly"):
        run.map(len, loader)


SCRIPT = """
import json, os, signal, socket, sys, time
import torch
from torch.utils.data import DataLoader, IterableDataset
import shoal.torch

def noisy(rows):
    return torch.tensor(rows)[:, None] + torch.randn(len(rows), 3)

def stuck(rows):
    if rows[0] > 0:
        print(os.getpid(), flush=True)
        time.sleep(600)
    return noisy(rows)

class Flow(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(30).tolist())

def hang(context):
    loader = DataLoader(range(9), collate_fn=stuck, num_workers=1, multiprocessing_context=context)
    with shoal.torch.Run({}, checkpoint="saves") as run:
        for step in run.steps(loader):
            with socket.create_connection(("127.0.0.1", int(sys.argv[3]))):
                next(batches := iter(step))
            next(batches)

def train(processes):
    torch.manual_seed(0)
    model, order, history = torch.nn.Linear(3, 1), torch.Generator(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    options = {"collate_fn": noisy, "num_workers": int(processes)}
    shuffled = DataLoader(range(30), 3, True, generator=order, **options)
    state = {"model": model, "optimizer": optimizer, "order": order, "history": history}
    with shoal.torch.Run(state, partitions=4) as run:
        for loader in shuffled, DataLoader(Flow(), 3, **options):
            for step in run.steps(loader, epochs=2):
                scale = torch.rand(())
                for x in step:
                    model(x.mul_(scale)).square().mean().backward()
                    if step.number in (4, 10) and os.environ.get("SHOAL_WORKER") == "1":
                        if not os.path.exists(f"killed-{step.number}"):
                            open(f"killed-{step.number}", "x").close()
                            os.kill(os.getpid(), signal.SIGKILL)
                optimizer.step()
                if step.ends_epoch:
                    history.append(run.map(lambda x: model(x).sum().item(), loader))
    if run.is_leader:
        with open(f"result-{processes}", "w") as file:
            json.dump([history, model.weight.tolist()], file)

if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
"""


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_a_busy_loader_process_holds_no_socket_and_dies_with_its_worker(tmp_path, context):
    (tmp_path / "script.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = [sys.executable, "script.py", "hang", context, str(server.getsockname()[1])]
        options = {"cwd": tmp_path, "env": clean_environment(tmp_path), "stdout": subprocess.PIPE}
        with subprocess.Popen(command, **options) as worker:
            try:
                child = psutil.Process(int(worker.stdout.readline()))
                with server.accept()[0] as peer:
                    peer.settimeout(30)
                    assert peer.recv(1) == b""  # though it was open when the process began
                child.terminate()
                child.send_signal(signal.SIGINT)
                with pytest.raises(psutil.TimeoutExpired):
                    child.wait(0.3)
            finally:
                worker.kill()
    wait_until(lambda: is_gone(child))


@pytest.mark.long
def test_a_job_that_loses_workers_has_the_bits_of_a_process_without_loader_processes(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", "train"]
    subprocess.run([*command, "0"], cwd=tmp_path, env=clean_environment(tmp_path), check=True)
    job = shoal_run("-n", "2:2", "--", *command, "2", cwd=tmp_path)
    assert job.code == 0, job
    assert {file.name for file in tmp_path.glob("killed-*")} == {"killed-4", "killed-10"}
    alone, together = (json.loads((tmp_path / f"result-{n}").read_text()) for n in (0, 2))
    assert len(alone[0]) == 4
    assert together == alone
