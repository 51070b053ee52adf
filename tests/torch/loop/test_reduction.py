"""Passes among real connections end with the plain tree's bits, whenever a worker dies."""

import itertools
import random
import threading
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from support.thread_ranks import on_hosts, plain_tree

from shoal.errors import PeerLost
from shoal.torch.loop import planes
from shoal.torch.loop.exchanges import PassExchange
from shoal.torch.loop.gradients import PartialSums, reals, summed_as
from shoal.torch.loop.reduction import Reduction
from shoal.training.partitions import assign
from shoal.training.worker_group import WorkerGroup

STEPS = 4
DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float64, torch.complex64]


class Death(BaseException):
    """Ends a rank in the middle of a transfer."""


class Worker:
    """One rank's parameters and sums, which outlive its connections."""

    def __init__(self, like, is_eager):
        self.parameters = [torch.nn.Parameter(x.clone()) for x in like]
        self.sums = PartialSums(self.parameters, set())
        self.reduction, self.is_eager = Reduction(self.sums), is_eager
        self.exchange, self.step, self.totals, self.batches = None, 0, {}, Counter()

    def run(self, group, gradients, changes):
        """Take the steps that are left. `gradients` has each batch's, by step and partition."""
        with self.sums.hooked():
            while self.step < STEPS:
                batches = gradients[self.step]
                self.exchange = self.exchange or PassExchange(
                    f"step {self.step}", 0, len(batches), self.sums, self.reduction
                )
                self.exchange.buffers = []
                for partition in self.exchange.work(group):
                    self.batches[self.step, partition] += 1
                    self._backward(batches[partition], (self.step, partition) in changes)
                total = self.exchange.combine(group)[0].gradients.gradients
                self.totals[self.step] = {index: x.clone() for index, x in total.items()}
                group.all_gather("has the result")
                self.step, self.exchange = self.step + 1, None

    def _backward(self, gradients, is_changed):
        is_changed = is_changed and not self.is_eager
        with self.sums.eagerly() if self.is_eager else nullcontext():
            for index, gradient in sorted(gradients.items(), reverse=True):
                self.parameters[index].backward(-gradient if is_changed else gradient.clone())
        for index in gradients if is_changed else ():
            self.parameters[index].grad.data.copy_(gradients[index])


def bits(gradients):
    return {i: reals(x).contiguous().numpy().tobytes() for i, x in gradients.items()}


def add(left, right):
    both = {i: left[i].clone() for i in left.keys() & right.keys()}
    for index, gradient in both.items():
        reals(gradient).add_(reals(right[index]))
    return left | right | both


def die_after(mesh, transfers):
    """Make a rank's connections close, as its death would, after some of their calls."""
    count = itertools.count()

    def dying(method):
        def call(*arguments):
            if next(count) == transfers:
                mesh.close()
                raise Death
            return method(*arguments)

        return call

    for transport in mesh.transports.values():
        for name in ("post", "post_message", "recv_into", "recv_combine"):
            setattr(transport, name, dying(getattr(transport, name)))


@pytest.mark.parametrize("seed", range(30))
def test_any_layout_and_any_death_give_the_bits_of_the_plain_tree(seed, monkeypatch):
    rng, numbers = random.Random(seed), torch.Generator().manual_seed(seed)
    shapes = [
        rng.choice([(), (0,), (7,), (3, 2, 4, 5), (30_011,)]) for _ in range(rng.randint(1, 6))
    ]
    like = [torch.zeros(shape, dtype=rng.choice(DTYPES)) for shape in shapes]
    like = [x.to(memory_format=torch.channels_last) if x.dim() == 4 else x for x in like]
    hosts = [rng.randrange(rng.choice([1, 2, 4])) for _ in range(rng.randint(2, 5))]
    partitions, bucket_bytes = rng.choice([1, 3, 4, 8, 11]), rng.choice([1, 500, 1 << 20])

    def batch():
        used = [index for index in range(len(like)) if rng.random() < 0.8]
        made = {i: torch.randn(like[i].shape, generator=numbers, dtype=like[i].dtype) for i in used}
        return {index: x * 10.0 ** rng.randint(-3, 3) for index, x in made.items()}

    counts = [partitions, partitions, rng.randint(1, partitions), partitions]
    gradients = [[batch() for _ in range(count)] for count in counts]
    changes = {(rng.randrange(STEPS), rng.randrange(partitions)) for _ in range(partitions)}
    workers = [Worker(like, seed % 2) for _ in hosts]
    victim, moment = rng.randrange(len(hosts)), rng.randrange(4 * STEPS)
    make_plane = planes.HostPlane.__init__

    def with_buckets(plane, group):
        make_plane(plane, group)
        plane.bucket_bytes = bucket_bytes

    monkeypatch.setattr(planes.HostPlane, "__init__", with_buckets)
    owners = assign(partitions, [[]] * len(hosts), avoid_loads=False)

    def until_the_death(mesh, interrupt):
        if mesh.rank == victim:
            die_after(mesh, moment)
        try:
            group = WorkerGroup(mesh, 0, owners, range(mesh.size), interrupt)
            workers[mesh.rank].run(group, gradients, changes)
        except (Death, PeerLost) as error:
            return type(error)

    assert on_hosts(hosts, until_the_death)[victim] is Death or moment >= 2 * STEPS
    ranks = [rank for rank in range(len(hosts)) if rank != victim]
    for rank in ranks:  # as a sync does, for those that another has left behind
        if workers[rank].step < max(workers[other].step for other in ranks):
            workers[rank].step, workers[rank].exchange = workers[rank].step + 1, None
    kept = [[p for p in range(partitions) if owners[p] == rank] for rank in ranks]
    new_owners = assign(partitions, kept, avoid_loads=True)

    def after_it(mesh, interrupt):
        group = WorkerGroup(mesh, 1, new_owners, range(mesh.size), interrupt)
        workers[ranks[mesh.rank]].run(group, gradients, changes)

    on_hosts([hosts[rank] for rank in ranks], after_it)
    for step, batches in enumerate(gradients):
        wide = [{i: x.to(summed_as(x.dtype)) for i, x in batch.items()} for batch in batches]
        assert all(
            bits(workers[rank].totals[step]) == bits(plain_tree(wide, add)) for rank in ranks
        )
    assert set(sum((workers[rank].batches for rank in ranks), Counter()).values()) <= {1}
    assert "shoal-gradients" not in [thread.name for thread in threading.enumerate()]


def test_between_hosts_a_bucket_crosses_before_the_backward_pass_ends():
    def run(mesh, interrupt):
        worker = Worker([torch.zeros(1 << 18)] * 2, is_eager=False)
        group, reduced = WorkerGroup(mesh, 0, [0, 1], [0, 1], interrupt), threading.Event()
        worker.run(group, [[{0: torch.ones(1 << 18), 1: torch.ones(1 << 18)}] * 2] * STEPS, ())
        reduce = worker.reduction._reduce
        worker.reduction._reduce = lambda *arguments: (reduce(*arguments), reduced.set())[0]
        exchange = PassExchange("the next step", 0, 2, worker.sums, worker.reduction)
        exchange.buffers = []
        for _ in exchange.work(group):
            worker.parameters[1].sum().backward()
            assert reduced.wait(60)
            worker.parameters[0].sum().backward()
        return [x[0].item() for x in exchange.combine(group)[0].gradients.gradients.values()]

    assert on_hosts([0, 1], run) == [[2, 2]] * 2
