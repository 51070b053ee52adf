"""A source's batches depend only on the seed, their epoch and their index."""

import itertools
import random
import weakref
from collections import UserDict, namedtuple
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader
from tqdm import tqdm

from shoal.errors import InvalidArgument
from shoal.torch import Run
from shoal.torch.data.sources import batches_of
from shoal.torch.state.digests import digest_of

GLOBAL_RNG = np.random.default_rng()


class Noisy(data.Dataset):
    """Rows with noise from every kind of generator, none of which the script has seeded."""

    def __init__(self):
        self.rng, self.more = np.random.default_rng(), [random.Random(), np.random.RandomState()]
        self.read, self.epoch = [], None

    def __len__(self):
        return 22

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, row):
        self.read.append(row)
        own = [generator.random() for generator in (self.rng, GLOBAL_RNG, *self.more)]
        noise = [torch.rand(()).item(), random.random(), np.random.rand(), *own]
        return torch.tensor([row, self.epoch, *noise])


class Buckets(data.Sampler):
    """A batch sampler with no length and a varying number of batches, which shuffles in place."""

    def __init__(self):
        self.rows = list(range(22))

    def __iter__(self):
        random.shuffle(self.rows)
        size = random.randint(2, 6)
        return (self.rows[at : at + size] for at in range(0, 22, size))


class Flow(data.IterableDataset):
    def __init__(self, count=22):
        self.count, self.rng = count, random.Random()

    def __iter__(self):
        info = data.get_worker_info()
        rows = itertools.count(*((info.id, info.num_workers) if info else ()))
        for row in itertools.takewhile(lambda row: row != self.count, rows):
            yield torch.tensor([row, random.random(), self.rng.random()])


def jittered(rows):
    return torch.stack(rows) + torch.rand(()) / 2


def places_of(source, epochs=3):
    for epoch in range(epochs):
        first, is_last = 0, False
        while not is_last:
            span = source.span(epoch, first, 4)
            yield from ((epoch, first + at) for at in range(span.size))
            first, is_last = first + span.size, span.ends_epoch


def everything(loader, epochs=3, seed=0):
    with closing(batches_of(loader, seed)) as source:
        return {place: source.get(*place) for place in places_of(source, epochs)}


def rows_of(batches, epoch):
    return [int(row[0]) for place, batch in batches.items() if place[0] == epoch for row in batch]


LOADERS = {
    "shuffled": lambda **more: DataLoader(Noisy(), 4, shuffle=True, collate_fn=jittered, **more),
    "generator": lambda **more: DataLoader(
        Noisy(), 4, shuffle=True, drop_last=True, generator=torch.Generator(), **more
    ),
    "weighted": lambda **more: DataLoader(
        Noisy(), 3, sampler=data.WeightedRandomSampler(range(1, 23), 20), **more
    ),
    "buckets": lambda **more: DataLoader(Noisy(), batch_sampler=Buckets(), **more),
    "unbatched": lambda **more: DataLoader(Noisy(), None, shuffle=True, **more),
    "stream": lambda **more: DataLoader(Flow(), 4, collate_fn=jittered, **more),
}


@pytest.mark.parametrize("processes", [0, 2])
@pytest.mark.parametrize("kind", LOADERS)
def test_batches_are_the_same_in_any_order_and_with_any_loader_processes(kind, processes):
    expected = everything(LOADERS[kind]())
    assert len({digest_of(batch) for batch in expected.values()}) == len(expected)
    rng, places = random.Random(0), list(expected)
    with closing(batches_of(LOADERS[kind](num_workers=processes), 0)) as source:
        for _ in range(4):  # each is a late start with another share, and a batch out of turn
            share = places[rng.randrange(len(places)) :: rng.randint(1, 3)]
            source.expect(iter(share))
            for place in [*share[:3], rng.choice(places), *share[3:6]]:
                assert torch.equal(source.get(*place), expected[place])


@pytest.mark.parametrize("kind", ["shuffled", "buckets"])
def test_each_epoch_has_every_row_in_a_new_order(kind):
    batches = everything(LOADERS[kind]())
    orders = [rows_of(batches, epoch) for epoch in range(3)]
    assert all(sorted(order) == list(range(22)) for order in orders)
    assert len(set(map(tuple, orders))) == 3
    assert all(int(batch[0, 1]) == epoch for (epoch, _), batch in batches.items())
    assert rows_of(everything(LOADERS[kind](), seed=1), 0) != orders[0]


class Many(data.Dataset):
    def __len__(self):
        return 512

    def __getitems__(self, rows):
        return [{"row": row} for row in rows]


class Counted(data.IterableDataset):
    def __iter__(self):
        return iter(range(10))

    def __len__(self):
        return 3  # wrong, as an estimate may be


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(Many(), 2),
        DataLoader(Many(), batch_sampler=data.BatchSampler(range(512), 1, False)),
        DataLoader(range(10), 4, drop_last=True, pin_memory=torch.cuda.is_available()),
        DataLoader({"a": 1, "b": 2}, 2, sampler=["b", "a", "b"]),
        DataLoader(np.arange(12).reshape(4, 3), None),
        DataLoader(Counted(), 4),
        DataLoader(Counted(), 4, drop_last=True),
        DataLoader(Counted(), None),
        Counted(),
        torch.arange(6).reshape(3, 2),
        data.TensorDataset(torch.arange(6).reshape(3, 2)),
    ],
)
def test_without_randomness_the_batches_are_the_loaders_own(loader):
    found = everything(loader, epochs=1).values()
    assert list(map(repr, found)) == [repr(batch) for batch in itertools.islice(loader, 600)]


def test_a_joiner_reads_only_its_own_rows():
    loader = LOADERS["buckets"]()
    batch = batches_of(loader, 0).get(2, 3)
    assert loader.dataset.read == batch[:, 0].tolist()


def test_an_endless_sampler_and_an_endless_stream():
    sampler = data.RandomSampler(range(100), replacement=True, num_samples=10**12)
    for loader in DataLoader(range(100), 2, sampler=sampler), DataLoader(Flow(-1), 2):
        source, joiner = batches_of(loader, 0), batches_of(loader, 0)
        early = source.get(0, 3)
        assert not source.span(0, 4400, 4).ends_epoch
        assert torch.equal(source.get(0, 4401), joiner.get(0, 4401))
        assert torch.equal(source.get(0, 3), early)


def test_a_streams_error_waits_for_the_step_that_needs_its_batch():
    source = batches_of(DataLoader(Counted(), None, collate_fn=lambda row: 1 / (row - 4)), 0)
    assert source.span(0, 0, 4) == (0, 0, 4, False)
    with pytest.raises(ZeroDivisionError):
        source.span(0, 4, 4)


Pair = namedtuple("Pair", "x y")


@dataclass
class Box:
    x: torch.Tensor


def test_a_batch_comes_back_unchanged_and_is_made_once():
    made = []

    def collate(rows):
        x = torch.tensor(rows)
        made.append(weakref.ref(x))
        return {"x": x, "more": UserDict(pair=Pair(x + 1, np.array(rows))), "box": Box(x + 2)}

    for loader in (DataLoader(rows, 2, collate_fn=collate) for rows in (range(10), Counted())):
        made.clear()
        with Run({}, partitions=2) as run:
            for step in run.steps(loader, epochs=1):
                seen = []
                for batch in itertools.chain(step, step):
                    seen.append(repr(batch))
                    batch.pop("x").zero_()
                    batch["box"].x.zero_()
                    batch["more"].pop("pair").y[:] = 0
                assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]
                assert sum(reference() is not None for reference in made) <= 3
        assert len(made) == 5


def test_a_list_of_batches_is_not_changed():
    batches = [[torch.ones(2)]]
    batches_of(batches, 0).get(0, 0).pop().zero_()
    assert batches[0][0].tolist() == [1, 1]


def test_a_distributed_sampler_covers_all_the_data_in_every_rank():
    rows = Noisy()
    samplers = [data.DistributedSampler(rows, *place) for place in ((1, 0), (4, 0), (4, 3))]
    found = [everything(DataLoader(rows, 4, sampler=sampler)) for sampler in samplers]
    assert len({digest_of(batches) for batches in found}) == 1
    assert sorted(rows_of(found[2], 0)) == list(range(22))
    assert rows_of(found[2], 0) != rows_of(found[2], 1)


def test_the_loaders_generator_chooses_the_order_and_is_left_as_it_was():
    orders = []
    for seed in 1, 2:
        generator = torch.Generator().manual_seed(seed)
        before = generator.get_state()
        orders.append(rows_of(everything(DataLoader(Noisy(), 4, True, generator=generator)), 0))
        assert torch.equal(generator.get_state(), before)
    assert orders[0] != orders[1]


def test_a_bar_around_the_loader_is_taken_off(capsys):
    loader = LOADERS["shuffled"]()
    assert digest_of(everything(tqdm(loader))) == digest_of(everything(loader))
    assert "around run.steps" in capsys.readouterr().err


class OwnIter(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


class OwnRanks(data.DistributedSampler):
    pass


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: OwnIter(range(4)), "OwnIter overrides __iter__.*collate_fn"),
        (lambda: (row for row in range(4)), "is an iterator.*IterableDataset"),
        (lambda: enumerate(DataLoader(range(4))), "is an iterator.*DataLoader itself"),
        (lambda: {"train": []}, "not a dict"),
        (lambda: DataLoader(range(4), sampler=OwnRanks(range(4), 2, 0)), "one of 2 parts"),
        (lambda: Wrapper(DataLoader(range(4), sampler=OwnRanks(range(4), 2, 0))), "of 2 parts"),
        (lambda: DataLoader(range(4), sampler=(row for row in [1])), "cannot be copied"),
        (lambda: DataLoader(range(4), batch_sampler=Wrapper([])), "no batch 0 in epoch 0"),
        (lambda: Wrapper(iter(range(4))), "no batch 0 in epoch 1.*from the beginning"),
        (
            lambda: Wrapper(DataLoader(range(4), num_workers=1, persistent_workers=True)),
            "persistent_workers",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_a_remedy(make, message):
    with pytest.raises(InvalidArgument, match=message):
        everything(make())


@pytest.mark.parametrize("loader", [Wrapper([]), DataLoader(range(4), batch_sampler=Wrapper([]))])
def test_a_map_over_no_batches_is_empty_and_steps_over_them_are_refused(loader):
    with Run({}) as run:
        assert run.map(len, loader) == []
        assert [run.map(len, loader) for _ in run.steps([0], steps=1)] == [[]]
    with pytest.raises(InvalidArgument, match="no batch 0"), Run({}) as run:
        next(iter(run.steps(loader)))
