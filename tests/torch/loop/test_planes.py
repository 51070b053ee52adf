"""The planes give the same bits, agree on a choice, and end their waits when a peer is lost."""

import math
import random
import threading

import pytest
import torch
from support.cli import wait_until
from support.thread_ranks import on_hosts

from shoal.collective.algorithms.reduction_order import plan_reduction
from shoal.errors import InvalidArgument, PeerLost
from shoal.torch.loop.planes import HostPlane, choice, distributed, plane_for, process_group
from shoal.torch.loop.planes.distributed import DistributedPlane
from shoal.torch.loop.planes.host import StagedPlane
from shoal.torch.loop.planes.process_group import ProcessGroup
from shoal.training.worker_group import WorkerGroup

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
PARAMETERS = [torch.nn.Parameter(torch.zeros(1))]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(autouse=True)
def on_gloo(monkeypatch):
    monkeypatch.setenv("SHOAL_GRADIENTS", "gloo")
    monkeypatch.setattr(ProcessGroup, "faults", {})
    choice._warn_once.cache_clear()
    yield
    wait_until(lambda: not {"shoal-process-group", "shoal-trial"} & thread_names())


def thread_names():
    return {thread.name for thread in threading.enumerate()}


def on_workers(size, function):
    def run(mesh, interrupt):
        return function(WorkerGroup(mesh, 0, range(size), range(size), interrupt))

    return on_hosts([0] * size, run)


def check_against_the_host(plane, group):
    rng, numbers = random.Random(0), torch.Generator().manual_seed(group.mesh.rank)
    for _ in range(25):
        owners = [rng.randrange(group.mesh.size) for _ in range(rng.choice([1, 3, 8, 11]))]
        length = rng.choice([0, 1, 2, 12, 5003])
        dtype, parts = rng.choice([torch.float32, torch.float64]), {}
        for span in plan_reduction(owners, group.mesh.rank).subtrees:
            part = torch.randn(length, generator=numbers, dtype=dtype) * 10.0 ** (span.start % 5)
            part[1::7], part[2::11], part[3::13] = -0.0, -math.nan, (-1) ** span.start * math.inf
            parts[span.start] = part
        sent = {at: part.to(plane.device, copy=True) for at, part in parts.items()}
        total, expected = torch.empty(length, dtype=dtype), torch.empty(length, dtype=dtype)
        plane.allreduce(owners, sent, total := total.to(plane.device))
        HostPlane(group).allreduce(owners, parts, expected)
        assert raw(total) == raw(expected)
        assert list(map(raw, sent.values())) == list(map(raw, parts.values()))
    group.all_gather("is done")
    return type(plane)


def raw(tensor):
    return tensor.cpu().numpy().tobytes()


@pytest.mark.parametrize(
    ("setting", "device", "size", "kind"),
    [
        *[("gloo", "cpu", size, DistributedPlane) for size in (1, 2, 3, 5)],
        pytest.param("nccl", "cuda", 1, DistributedPlane, marks=needs_gpu),
        pytest.param("auto", "cuda", 3, StagedPlane, marks=needs_gpu),
    ],
)
def test_a_plane_gives_the_bits_of_the_host(setting, device, size, kind, monkeypatch):
    def run(group):
        return check_against_the_host(plane_for(group, parameters), group)

    monkeypatch.setenv("SHOAL_GRADIENTS", setting)
    parameters = [torch.nn.Parameter(torch.zeros(1, device=device))]
    assert on_workers(size, run) == [kind] * size
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("moment", ["start", "transfer"])
@pytest.mark.parametrize("fate", ["dies", "freezes"])
def test_a_lost_peer_ends_the_wait(fate, moment, monkeypatch):
    interrupts, waiting, left = [], threading.Barrier(3), threading.Barrier(3)
    make_gloo = process_group._gloo
    # Gloo connects to rank 0 first. Without a later rank an old Gloo is left half connected, and
    # its constructor's thread, which the survivors leave behind, would outlive this test.
    lost = 0 if moment == "start" else 1

    def is_lost(group):
        waiting.wait(20)
        if group.mesh.rank != lost:
            return False
        if fate == "dies":
            group.mesh.close()
        else:  # as the controller does
            wait_until(lambda: moment == "start" or all(x._pending for x in survivors))
            for interrupt in interrupts:
                interrupt.set("a worker is frozen")
        return True

    def absent_at_start(store, group):
        if is_lost(group):
            store.get("a key that never comes")
        return make_gloo(store, group)

    def transfer(group):
        plane = plane_for(group, PARAMETERS)
        survivors.extend([plane.process_group] * (group.mesh.rank != lost))
        if not is_lost(group):
            plane.allreduce([0, 1, 2], {group.mesh.rank: torch.ones(9)}, torch.empty(9))
        return plane

    def run(group):
        interrupts.extend([group.interrupt] * (group.mesh.rank != lost or moment == "start"))
        try:
            outcome = transfer(group)
        except PeerLost:
            outcome = PeerLost
            if fate == "dies":  # as a worker does, by which the others hear of it
                group.mesh.close()
        left.wait(20)  # a frozen peer keeps its connections until then
        return outcome

    survivors = []
    if moment == "start":
        monkeypatch.setitem(process_group._BACKENDS, "gloo", absent_at_start)
    outcomes = on_workers(3, run)
    del outcomes[lost]
    assert outcomes == [PeerLost] * 2
    assert not ProcessGroup.faults


@pytest.mark.parametrize(
    ("setting", "device"), [("gloo", "cpu"), pytest.param("nccl", "cuda", marks=needs_gpu)]
)
def test_an_aborted_group_leaves_the_device_fit_for_the_next(setting, device, monkeypatch):
    monkeypatch.setenv("SHOAL_GRADIENTS", setting)
    ones = torch.ones(1 << 20, device=device)
    for _ in range(3):
        group, total = WorkerGroup.alone(1), torch.zeros_like(ones)
        plane = plane_for(group, [torch.nn.Parameter(ones)])
        plane.allreduce([0], {0: ones}, total)
        assert torch.equal(total, ones)
        group.interrupt.set("a worker is frozen")
        with pytest.raises(PeerLost):
            plane.allreduce([0], {0: ones}, total)
        wait_until(lambda: "shoal-process-group" not in thread_names())


def refusals(size):
    def run(group):
        with pytest.raises(InvalidArgument) as caught:
            plane_for(group, PARAMETERS)
        return str(caught.value)

    [message] = set(on_workers(size, run))
    return message


@pytest.mark.parametrize(
    ("setting", "message"),
    [("nccl", "is nccl, but worker 0 has its parameters on cpu"), ("mpi", "is 'mpi'. Set it to")],
)
def test_a_setting_that_cannot_be_met_is_refused(setting, message, monkeypatch):
    monkeypatch.setenv("SHOAL_GRADIENTS", setting)
    assert message in refusals(2)


def test_a_plane_that_adds_in_another_order_fails_its_trial(monkeypatch):
    monkeypatch.setattr(distributed, "_tree_sum", lambda _, slices: sum(slices.values()))
    assert "its sums differ from those of the host" in refusals(2)


def test_a_backend_that_fails_while_all_live_is_not_used_again(monkeypatch):
    def run(group):
        plane = plane_for(group, PARAMETERS)
        with pytest.raises(PeerLost, match="a transfer over gloo failed"):
            plane.process_group.all_to_all(torch.empty(2), torch.empty(2), [5, 5], [5, 5])
        both_have_failed.wait(60)  # or the other would see this one leave

    both_have_failed = threading.Barrier(2)
    monkeypatch.setattr(process_group, "_BLAME_SECONDS", 0)
    on_workers(2, run)
    assert "saw it fail earlier" in refusals(2)


def broken(store, group):
    if group.mesh.rank == 1:
        raise RuntimeError("no route\nand more")
    # As a backend waits for its peers. An old Gloo that is half connected would never return.
    store.wait(["the address of rank 1"])


@pytest.mark.parametrize(
    ("gpus", "backend", "reason"),
    [
        ("abc", process_group._gloo, None),
        ("aba", process_group._gloo, "workers 0 and 2 share a GPU"),
        ("abc", broken, "a trial failed in worker 1: no route"),
    ],
)
def test_all_choose_nccl_or_all_stage_and_one_says_why(gpus, backend, reason, monkeypatch, capsys):
    def run(group):
        ours.gpu = gpus[group.mesh.rank]
        return check_against_the_host(plane_for(group, PARAMETERS), group)

    ours = threading.local()
    monkeypatch.setattr(choice, "_offer", lambda _: choice._Offer("auto", "cuda", ours.gpu, None))
    monkeypatch.setitem(process_group._BACKENDS, "nccl", backend)
    assert on_workers(3, run) == [StagedPlane if reason else DistributedPlane] * 3
    line = f"shoal: gradients pass through host memory, and not over NCCL: {reason}.\n"
    assert capsys.readouterr().err == (line if reason else "")
