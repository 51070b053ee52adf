"""One rank of the collectives benchmark, started by mpiexec.

A side is one library under test: a function that takes an array and returns the collectives on it,
by name. To keep the work equal, allgather and reduce_scatter return a new array on every side.
"""

import json
import math
import os
import statistics
import sys
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
import torch.distributed as dist
from mpi4py import MPI

from shoal.collective import Communicator, Interrupt, Listener, connect
from shoal.collective.dtypes import dtype_named

TURN_SECONDS = 0.03

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size


def shoal_side(shared_memory):
    listener = Listener("127.0.0.1", comm.bcast(os.urandom(32)), shared_memory=shared_memory)
    peers = comm.allgather(listener.endpoint)
    mesh = connect(listener, rank, peers, generation=0, interrupt=Interrupt(), timeout=120)
    if any(mesh.shares_memory_with(peer) != shared_memory for peer in mesh.transports):
        raise RuntimeError("shoal is not using the transport that is to be measured")
    world = Communicator(mesh)
    return lambda a: {
        "barrier": world.barrier,
        "allreduce": lambda: world.allreduce(a),
        "broadcast": lambda: world.broadcast(a),
        "allgather": lambda: world.allgather(a),
        "reduce_scatter": lambda: world.reduce_scatter(a),
    }


def mpich_side(a):
    counts = [len(part) for part in np.array_split(a, size)]
    even = len(set(counts)) == 1

    def allgather():
        out = np.empty((size, len(a)), a.dtype)
        comm.Allgather(a, out)
        return out

    def reduce_scatter():
        out = np.empty(counts[rank], a.dtype)
        comm.Reduce_scatter_block(a, out) if even else comm.Reduce_scatter(a, out, counts)
        return out

    return {
        "barrier": comm.Barrier,
        "allreduce": lambda: comm.Allreduce(MPI.IN_PLACE, a),
        "broadcast": lambda: comm.Bcast(a),
        "allgather": allgather,
        "reduce_scatter": reduce_scatter,
    }


def gloo_side(a):
    tensor = torch.from_numpy(a.view(f"i{a.itemsize}")).view(getattr(torch, a.dtype.name))
    parts = list(tensor.tensor_split(size))

    def allgather():
        out = np.empty((size, len(a)), a.dtype)
        dist.all_gather(list(torch.from_numpy(out)), tensor)
        return out

    def reduce_scatter():
        out = np.empty(len(parts[rank]), a.dtype)
        dist.reduce_scatter(torch.from_numpy(out), parts)
        return out

    return {
        "barrier": dist.barrier,
        "allreduce": lambda: dist.all_reduce(tensor),
        "broadcast": lambda: dist.broadcast(tensor, 0),
        "allgather": allgather,
        "reduce_scatter": reduce_scatter,
    }


def measure(sides, operation, nbytes, dtype, turns):
    is_half = dtype.itemsize == 2
    period = 251 // size - size if is_half else 65_521  # so that every sum is exact
    ramp = (np.arange(nbytes // dtype.itemsize) % period).astype(dtype)
    total = (ramp * size + sum(range(size))).astype(dtype)
    # Repeated sums of float32 start from zeros, which cannot overflow. The time to add 16-bit
    # floats depends on their values, so those start from numbers like a gradient's.
    timed = np.random.default_rng(rank).normal(0, 0.01, len(ramp)).astype(dtype) if is_half else 0
    expected = {
        "allreduce": lambda: total,
        "broadcast": lambda: ramp,
        "allgather": lambda: np.stack([ramp + other for other in range(size)]),
        "reduce_scatter": lambda: np.array_split(total, size)[rank],
    }[operation]()
    a = np.empty_like(ramp)
    repeats = dict.fromkeys(sides, 3)
    seconds = {name: [] for name in sides}
    for _ in range(1 + turns):  # the first turn warms up, and sets the length of the next
        for name, side in sides.items():
            calls = side(a)
            call = calls[operation]
            a[...] = ramp + rank
            result = call()
            if not np.array_equal(
                a if operation in ("allreduce", "broadcast") else result, expected
            ):
                raise RuntimeError(f"{name} got {operation} of {nbytes} bytes wrong")
            del result
            a[...] = timed
            calls["barrier"]()
            started = perf_counter()
            for _ in range(repeats[name]):
                call()
            each = (perf_counter() - started) / repeats[name]
            calls["barrier"]()  # MPICH spins while it waits, and would slow a rank still at work
            seconds[name].append(comm.allreduce(each, MPI.MAX))
            repeats[name] = max(1, round(TURN_SECONDS / min(seconds[name])))
            if is_half:
                repeats[name] = min(repeats[name], int(16 / math.log2(size)))  # nor may these
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    return {"operation": operation, "bytes": nbytes, "dtype": dtype.name, **medians}


def main(plan):
    directory = Path(plan["directory"])
    store = dist.FileStore(str(directory / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    sides = {
        "shm": shoal_side(shared_memory=True),
        "mpich": mpich_side,
        "tcp": shoal_side(shared_memory=False),
        "gloo": gloo_side,
    }
    sides = {name: sides[name] for name in plan["sides"]}
    rows = [
        measure(sides, operation, nbytes, dtype_named(dtype), plan["turns"])
        for dtype in plan["dtypes"]
        for operation in plan["operations"]
        for nbytes in plan["sizes"]
    ]
    dist.destroy_process_group()
    if rank == 0:
        (directory / "rows.json").write_text(json.dumps(rows))


if __name__ == "__main__":
    try:
        main(json.loads(sys.argv[1]))
    except Exception:
        sys.excepthook(*sys.exc_info())
        comm.Abort(1)  # otherwise the other ranks would wait for ever
