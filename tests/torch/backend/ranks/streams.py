"""Checks that operations follow the caller's CUDA stream, with two ranks on one GPU."""

import torch
import torch.distributed as dist

import shoal.torch  # noqa: F401

ROWS = 20_000


def stall():
    torch.cuda._sleep(100_000_000)


def late(value, columns):
    """Return a strided tensor that the current stream fills well after this returns."""
    tensor = torch.zeros(ROWS, 2 * columns)[:, ::2]
    stall()
    return tensor.fill_(value)


torch.set_default_device("cuda")
dist.init_process_group("shoal", device_id=torch.device("cuda", 0))
rank = dist.get_rank()
for columns in (1, 500):
    with torch.cuda.stream(torch.cuda.Stream()):
        dist.all_reduce(got := late(rank + 1, columns))
        assert got.eq(3).all()
        dist.all_reduce(got := late(rank + 1, columns), async_op=True).wait()
        assert got.eq(3).all()
        work = dist.broadcast(got := late(rank + 1, columns), 1, async_op=True)
        sent = dist.isend(late(rank + 5, columns), 1 - rank)
        dist.recv(received := late(0, columns), 1 - rank)
        sent.wait()
    with torch.cuda.stream(torch.cuda.Stream()):  # a finished operation is visible to any stream
        assert work.get_future().wait()[0].eq(2).all()
        assert received.eq(6 - rank).all()

# Nor does an operation wait for work on the default stream, which it does not depend on.
with torch.cuda.stream(torch.cuda.Stream()):
    got = late(rank + 1, 1)
    with torch.cuda.stream(torch.cuda.default_stream()):
        torch.cuda._sleep(4_000_000_000)
    dist.all_reduce(got, async_op=True).wait()
    assert not torch.cuda.default_stream().query()
    assert got.eq(3).all()

dist.all_reduce(got := torch.eye(3).to_sparse())
assert torch.equal(got.to_dense(), 2 * torch.eye(3))
dist.barrier()
dist.destroy_process_group()
print("passed")
