"""Checks every backend operation on three ranks, against answers that each rank computes alone."""

import functools
import os
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp as Op

import shoal.torch  # noqa: F401
from shoal.errors import InvalidArgument, Mismatch, PeerTimeout

warnings.simplefilter("ignore", FutureWarning)
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
RANKS = range(SIZE)
DEVICE = os.environ.get("DEVICE", "cpu")
LENGTHS = (0, 5, 300_001)  # the last is several chunks


def data(seed, length=5, dtype=torch.float32):
    values = torch.randint(-3, 4, [length], generator=torch.Generator().manual_seed(seed))
    return values.to(DEVICE, dtype)


def blank(length=5, dtype=torch.float32):
    """Return a non-contiguous tensor to receive into."""
    return torch.full([length, 2], 99, device=DEVICE).to(dtype)[:, 0]


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def reductions():
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    exact = [torch.bool, torch.uint8, torch.int32, torch.int64]
    for op, combine, dtypes in [
        (Op.SUM, torch.add, [*floats, *exact, torch.complex64]),
        (Op.PRODUCT, torch.mul, floats + exact),
        (Op.MIN, torch.minimum, floats + exact),
        (Op.MAX, torch.maximum, floats + exact),
        (Op.BAND, torch.bitwise_and, exact),
        (Op.BOR, torch.bitwise_or, exact),
        (Op.BXOR, torch.bitwise_xor, exact),
        (Op.AVG, torch.add, [*floats, torch.int32]),
        (dist._make_nccl_premul_sum(0.5), torch.add, floats),
    ]:
        for dtype in dtypes:
            for length in (6, 36_000) if dtype in (torch.bfloat16, torch.int32) else (6,):
                each = [data(rank, length, dtype) for rank in RANKS]
                total, mine = functools.reduce(combine, each), each[RANK]
                if op == Op.AVG:
                    total = (total.double() / SIZE).to(dtype)
                elif op == Op.PREMUL_SUM:
                    total = total / 2
                dist.all_reduce(got := mine.clone(), op)
                same(got, total)
                if dtype.is_complex:
                    continue
                dist.reduce(got := mine.clone(), 1, op)
                same(got, total if RANK == 1 else mine)
                dist.reduce_scatter_tensor(got := blank(length // SIZE, dtype), mine, op)
                same(got, total.chunk(SIZE)[RANK])
                same(mine, data(RANK, length, dtype))
    for sizes in ([2, 2, 2], [1, 0, 5]):
        dist.reduce_scatter(got := blank(sizes[RANK]), list(data(RANK, 6).split(sizes)))
        same(got, sum(data(rank, 6) for rank in RANKS).split(sizes)[RANK])


def layouts():
    total = sum(data(rank, 6) for rank in RANKS).view(2, 3)
    dist.all_reduce(got := data(RANK, 6).view(2, 3).T)
    same(got, total.T)
    dist.all_reduce(got := data(RANK, 6)[0])
    same(got, total[0, 0])
    dist.all_reduce(got := data(RANK, 6).view(2, 3).to_sparse(1))
    same(got.to_dense(), total)
    dist.broadcast(got := torch.nn.Parameter(data(RANK)), 2)
    same(got.data, data(2))
    with torch.inference_mode():
        dist.broadcast(got := blank().copy_(data(RANK)), 2, async_op=True).wait()
    same(got, data(2))
    dist.broadcast(got := data(RANK, dtype=torch.float8_e4m3fn), 1)
    same(got.float(), data(1))


def moves():
    for dtype in (torch.float32, torch.bfloat16, torch.bool):
        for n in LENGTHS if dtype == torch.float32 else (5,):
            each = [data(rank, n, dtype) for rank in RANKS]
            dist.broadcast(got := each[RANK].clone(), 1)
            same(got, each[1])
            dist.all_gather(got := [blank(n, dtype) for _ in RANKS], each[RANK])
            same(got, each)
            dist.all_gather_into_tensor(got := blank(n * SIZE, dtype), each[RANK])
            same(got, torch.cat(each))
            got = [blank(n, dtype) for _ in RANKS] if RANK == 2 else None
            dist.gather(each[RANK], got, 2)
            same(got, each if RANK == 2 else None)
            dist.scatter(got := blank(n, dtype), each if RANK == 1 else None, 1)
            same(got, each[RANK])
            sent = [data(10 * RANK + to, n * to, dtype) for to in RANKS]
            due = [data(10 * source + RANK, n * RANK, dtype) for source in RANKS]
            dist.all_to_all(got := [blank(n * RANK, dtype) for _ in RANKS], sent)
            same(got, due)
            got = blank(n * RANK * SIZE, dtype)
            dist.all_to_all_single(got, torch.cat(sent), [*map(len, due)], [*map(len, sent)])
            same(got, torch.cat(due))
    dist.all_to_all_single(got := blank(6).view(3, 2), data(RANK, 6).view(3, 2))
    same(got, torch.stack([data(rank, 6).view(3, 2)[RANK] for rank in RANKS]))
    dist.all_gather(got := [blank(rank) for rank in RANKS], data(RANK, RANK))
    same(got, [data(rank, rank) for rank in RANKS])


def objects():
    each = [{"rank": "x" * rank} for rank in RANKS]
    dist.all_gather_object(got := [None] * SIZE, each[RANK])
    assert got == each
    dist.broadcast_object_list(got := [each[RANK]], 1)
    assert got == [each[1]]
    dist.gather_object(each[RANK], got := [None] * SIZE if RANK == 0 else None)
    assert got == (each if RANK == 0 else None)
    dist.scatter_object_list(got := [None], each, 0)
    assert got == [each[RANK]]
    if RANK == 0:
        dist.send_object_list(each, 1)
    elif RANK == 1:
        assert dist.recv_object_list(got := [None] * SIZE, 0) == 0
        assert got == each


def messages():
    after, before, big = (RANK + 1) % SIZE, (RANK - 1) % SIZE, 3_000_000
    receive = dist.irecv(got := blank(big), before)
    dist.barrier()  # an open receive holds up no collective
    dist.send(data(RANK, big), after)
    receive.wait()
    same(got, data(before, big))

    sends = [dist.isend(data(n, n), after, tag=tag) for n, tag in enumerate([7, 7, 8, 7])]
    for n, tag in [(2, 8), (0, 7), (1, 7), (3, 7)]:
        dist.recv(got := blank(n), before, tag=tag)
        same(got, data(n, n))
    sends += dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, data(RANK), before), dist.P2POp(dist.irecv, got := blank(), after)]
    )
    assert all(work.wait() for work in sends)
    same(got, data(after))

    if RANK:
        dist.send(data(RANK), 0, tag=1)
    else:
        got = {dist.recv(tensor, tag=1): tensor for tensor in (blank(), blank())}
        same(got, {1: data(1), 2: data(2)})


def in_flight():
    totals = [sum(data(rank + n, n) for rank in RANKS) for n in LENGTHS]
    got = [data(RANK + n, n) for n in LENGTHS]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in got]
    dist.barrier()
    assert all(work.is_completed() for work in works)
    same([work.get_future().wait()[0] for work in works], totals)

    dist.all_reduce_coalesced(got := [data(RANK + n, n) for n in LENGTHS])
    same(got, totals)
    got = [[blank(n) for n in LENGTHS] for _ in RANKS]
    dist.all_gather_coalesced(got, [data(RANK, n) for n in LENGTHS])
    same(got, [[data(rank, n) for n in LENGTHS] for rank in RANKS])
    got = [blank(n * SIZE) for n in LENGTHS]
    with dist._coalescing_manager(device=torch.device(DEVICE), async_ops=True) as batch:
        for n, whole in zip(LENGTHS, got, strict=True):
            dist.all_gather_into_tensor(whole, data(RANK, n))
    batch.wait()
    same(got, [torch.cat([data(rank, n) for rank in RANKS]) for n in LENGTHS])

    if RANK == 0:  # a wait may give up, and the operation goes on
        work = dist.barrier(async_op=True)
        with pytest.raises(PeerTimeout):
            work.wait(timedelta(milliseconds=10))
        for rank in (1, 2):
            dist.send(data(0), rank)
        work.wait()
    else:
        dist.recv(blank(), 0)
        dist.barrier()


def subgroups():
    for ranks in ([0, 2], [1], [1, 2]):
        group = dist.new_group(ranks)
        if RANK in ranks:
            assert dist.get_backend(group) == group.name() == "shoal"
            dist.all_reduce(got := data(RANK), group=group)
            same(got, sum(map(data, ranks)))
            dist.scatter(got, [*map(data, ranks)] if ranks[-1] == RANK else None, ranks[-1], group)
            same(got, data(RANK))
            dist.destroy_process_group(group)


def refusals():
    """Check that bad calls raise clear errors, and that none of them fails the group."""
    for error, words, call in [
        (Mismatch, "disagree", lambda: dist.all_reduce(data(0, 1 + RANK))),
        (Mismatch, "root=2", lambda: dist.gather(data(0), [blank()] * SIZE, RANK)),
        (Mismatch, "expects", lambda: dist.all_to_all([blank(4)] * SIZE, [data(0)] * SIZE)),
        (InvalidArgument, "BAND for torch.float32", lambda: dist.all_reduce(data(0), Op.BAND)),
        (InvalidArgument, "list of 3", lambda: dist.all_gather([blank()], data(0))),
        (InvalidArgument, "3 x 5", lambda: dist.all_gather_into_tensor(blank(), data(0))),
        (InvalidArgument, "evenly", lambda: dist.all_to_all_single(blank(), data(0))),
        (InvalidArgument, "dense", lambda: dist.broadcast(data(0).to_sparse(), 0)),
        (InvalidArgument, "another rank", lambda: dist.isend(data(0), RANK)),
    ]:
        with pytest.raises(error, match=words) as caught:
            call()
        assert isinstance(caught.value, RuntimeError)
    dist.send(data(0, 6), (RANK + 1) % SIZE)
    with pytest.raises(Mismatch, match="space for 20 bytes"):
        dist.recv(blank(), (RANK - 1) % SIZE)
    dist.barrier()


for transport in ("shm", "tcp"):  # the second group finds the first one's keys in the store
    os.environ["SHOAL_TRANSPORT"] = transport
    dist.init_process_group("shoal", timeout=timedelta(seconds=60))
    if transport == "shm":  # the arithmetic is the same over both
        reductions()
    for check in (layouts, moves, objects, messages, in_flight, subgroups, refusals):
        check()
    world = dist.group.WORLD
    last = dist.all_reduce(total := data(RANK), async_op=True)
    dist.destroy_process_group()
    same(total, sum(map(data, RANKS)))
    with pytest.raises(RuntimeError, match="destroyed"):
        world.barrier().wait()
    print(f"rank {RANK} passed over {transport}")
