"""The sliced allreduce has the bits of the plain tree, and moves as much as a ring."""

import random

import numpy as np
import pytest
from support.thread_ranks import on_hosts, plain_tree

from shoal.collective.algorithms import tree_allreduce
from shoal.collective.algorithms.reduction_order import plan_reduction
from shoal.collective.algorithms.tree_allreduce import TreeAllreduce
from shoal.collective.transport.tcp import TcpTransport
from shoal.errors import PeerLost
from shoal.training.partitions import assign


def reduce(mesh, owners, values, combine=np.add, **options):
    spans = plan_reduction(owners, mesh.rank).subtrees
    parts = {span.start: plain_tree(values, combine, span).copy() for span in spans}
    before = {start: part.tobytes() for start, part in parts.items()}
    total = np.empty_like(values[0])
    TreeAllreduce(mesh, owners).run(parts, total, combine, **options)
    assert before == {start: part.tobytes() for start, part in parts.items()}
    return total.tobytes()


@pytest.mark.parametrize("seed", range(40))
def test_any_layout_gives_the_bits_of_the_plain_tree(seed, monkeypatch):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    monkeypatch.setattr(tree_allreduce, "_SMALLEST_SLICE_BYTES", rng.choice([1, 16 << 10]))
    monkeypatch.setattr(tree_allreduce, "_ROUND_BYTES", rng.choice([512 << 10, 2 << 20]))
    hosts = [rng.randrange(rng.choice([1, 2, 2, 4])) for _ in range(rng.randint(1, 6))]
    cases = []
    for _ in range(5):
        count, length = rng.choice([1, 2, 3, 7, 8, 40]), rng.choice([0, 1, 5, 1001, 70_001])
        owners = [rng.randrange(len(hosts)) for _ in range(count)]
        values = numbers.normal(size=(count, length)) * 10.0 ** numbers.integers(-3, 3, (count, 1))
        combine = rng.choice([np.add, np.add, np.minimum])
        if combine is np.minimum:  # which of two equal zeros it keeps depends on their order
            values = np.copysign(0, values)
        values = values.astype(rng.choice([np.float32, np.float64, np.float16, np.int32]))
        root = rng.choice([None, None, rng.randrange(len(hosts))])
        chunk = rng.choice([None, max(8, length // 3)])
        cases.append((rng.choice([owners, sorted(owners)]), values, combine, root, chunk))

    def run(mesh, _):
        for owners, values, combine, root, chunk in cases:
            total = reduce(mesh, owners, values, combine, root=root, chunk_bytes=chunk)
            assert root not in (None, mesh.rank) or total == plain_tree(values, combine).tobytes()

    on_hosts(hosts, run)


@pytest.mark.parametrize("hosts", [[0, 1], [0, 1, 2], [0, 0, 1], [0, 1, 0, 1, 1]], ids=str)
def test_arrays_of_any_size_follow_each_other_without_a_wait(hosts):
    numbers, owners = np.random.default_rng(0), assign(7, [[]] * len(hosts), avoid_loads=False)
    arrays = [numbers.random((7, n), np.float32) for n in (70_001, 3, 0, 2_000_001, 1, 9_000)]

    def run(mesh, _):
        tree, totals = TreeAllreduce(mesh, owners), [np.empty_like(x[0]) for x in arrays]
        for values, total in zip(arrays, totals, strict=True):
            spans = plan_reduction(owners, mesh.rank).subtrees
            parts = {span.start: plain_tree(values, np.add, span) for span in spans}
            tree.run(parts, total, np.add, waits=False)
        tree.wait()
        return [total.tobytes() for total in totals]

    expected = [plain_tree(values, np.add).tobytes() for values in arrays]
    assert all(totals == expected for totals in on_hosts(hosts, run))


@pytest.mark.parametrize("hosts", [[0, 1, 2], [0, 0, 1], [0, 1, 0, 1]], ids=str)
@pytest.mark.parametrize("sent", range(5))
def test_a_rank_that_leaves_with_rounds_under_way_ends_every_wait(hosts, sent):
    owners, leaver = assign(4, [[]] * len(hosts), avoid_loads=False), sent % len(hosts)
    values = np.ones((4, 150_001), np.float32)

    def run(mesh, _):
        tree, spans = TreeAllreduce(mesh, owners), plan_reduction(owners, mesh.rank).subtrees
        parts = {span.start: plain_tree(values, np.add, span) for span in spans}
        try:
            for _ in range(sent if mesh.rank == leaver else 5):
                tree.run(parts, np.empty_like(values[0]), np.add, waits=False)
            if mesh.rank != leaver:
                tree.wait()
        except PeerLost as error:
            return type(error)  # not PeerTimeout, as after a hang
        finally:
            mesh.close()
        return None

    assert on_hosts(hosts, run) == [None if at == leaver else PeerLost for at in range(len(hosts))]


@pytest.mark.parametrize(
    ("hosts", "partitions", "gradients"),
    [
        pytest.param(range(8), 8, 1.75, id="8 hosts move what a ring does"),
        pytest.param(range(4), 16, 1.5, id="more partitions move no more"),
        pytest.param([0, 0, 1, 1], 4, 1.0, id="a host's workers cross the network once"),
        pytest.param(range(3), 8, 2.0, id="shares that are no subtrees move more"),
    ],
)
def test_the_bytes_that_leave_the_busiest_host(hosts, partitions, gradients, monkeypatch):
    sent, post = dict.fromkeys(hosts, 0), TcpTransport.post
    values = np.ones((partitions, 3 << 17), np.float32)

    def counted(transport, a):
        counts[transport] = counts.get(transport, 0) + a.nbytes
        post(transport, a)

    def run(mesh, _):
        reduce(mesh, assign(partitions, [[]] * mesh.size, avoid_loads=False), values)
        return sum(counts.get(transport, 0) for transport in mesh.transports.values())

    counts = {}
    monkeypatch.setattr(TcpTransport, "post", counted)
    for host, nbytes in zip(hosts, on_hosts(list(hosts), run), strict=True):
        sent[host] += nbytes
    assert max(sent.values()) / values[0].nbytes == pytest.approx(gradients, rel=1e-3)
