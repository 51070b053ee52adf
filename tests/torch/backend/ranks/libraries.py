"""Uses torch's own distributed libraries on two ranks, first on Gloo and then on shoal.

Prints, for each use, that the results match or what went wrong.
"""

import itertools
import os
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.algorithms.model_averaging.utils import average_parameters
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import shoal.torch  # noqa: F401

RANK = int(os.environ["RANK"])
STORES = itertools.count()
CPU = torch.device("cpu")
# In torch 2.6, freeing a Gloo group just after its last work can deadlock on the GIL.
GLOO_GROUPS = []


def mine():
    return torch.arange(4.0) + 10 * RANK


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))


def backend_object():
    world = dist.group.WORLD
    backend = world._get_backend(CPU)
    assert backend.name() == world.name()
    backend._set_default_timeout(timedelta(seconds=120))
    return [CPU in world._device_types, backend.rank(), backend.size()]


def saved_and_loaded(save):
    folder = f"{save.__name__}-{dist.get_backend()}"
    sharded = distribute_tensor(torch.arange(6.0), init_device_mesh("cpu", (2,)), [Shard(0)])
    outcome = save({f"own{RANK}": mine(), "sharded": sharded}, checkpoint_id=folder)
    if save is dcp.async_save:
        outcome.result()
    state = {f"own{RANK}": torch.zeros(4), "sharded": torch.zeros(6)}
    dcp.load(state, checkpoint_id=folder)
    assert torch.equal(state[f"own{RANK}"], mine())
    return state


def checkpoint():
    return saved_and_loaded(dcp.save)


def asynchronous_checkpoint():
    return saved_and_loaded(dcp.async_save)


def state_broadcast_from_rank_0():
    model = fully_shard(network(seed=1), mesh=init_device_mesh("cpu", (2,)))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if RANK else network().state_dict(), options=options)
    return [parameter.full_tensor() for parameter in model.parameters()]


def train_unevenly(model, optimizer, joinables, **options):
    with Join(joinables, **options):
        for _ in range(2 + RANK):
            optimizer.zero_grad()
            loss = model(mine()).sum()
            loss.backward()
            optimizer.step()
    return model.state_dict()


def zero_redundancy_optimizer():
    model = DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
    state = train_unevenly(model, optimizer, [model, optimizer])
    optimizer.consolidate_state_dict()
    return state, RANK or optimizer.state_dict()["state"]


def join_that_counts_the_remaining_ranks():
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return train_unevenly(model, optimizer, [model], divide_by_initial_world_size=False)


def functional_collectives():
    world = dist.group.WORLD
    started = [
        functional.all_reduce(mine(), "sum", world),
        *functional.all_reduce_coalesced([mine(), mine()], "max", world),
        functional.broadcast(mine(), 1, world),
        functional.all_gather_tensor(mine(), 0, world),
        functional.reduce_scatter_tensor(mine(), "sum", 0, world),
        functional.all_to_all_single(mine(), None, None, world),
    ]
    dist.barrier()
    return [tensor + 0 for tensor in started]


def differentiable_collectives():
    leaf = mine().requires_grad_()
    (differentiable.all_reduce(leaf) * sum(differentiable.all_gather(leaf))).sum().backward()
    return leaf.grad


def tensor_parallelism():
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))["tensor"]
    model = parallelize_module(network(), mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    model(torch.ones(3, 4)).sum().backward()
    rows = distribute_tensor(torch.arange(15.0).view(3, 5), mesh, [Shard(0)])
    terms = type(rows).from_local(mine(), mesh, [Partial()])
    moved = [rows.redistribute(placements=[to]) for to in (Shard(1), Replicate())]
    moved.append(terms.redistribute(placements=[Shard(0)]))
    return model[0].weight.grad.full_tensor(), [tensor.to_local() + 0 for tensor in moved]


def subgroups():
    group, _ = dist.new_subgroups(2)
    model = network(seed=RANK)
    average_parameters(model.parameters(), group)
    alone = dist.new_group([RANK], use_local_synchronization=True)
    dist.all_reduce(own := mine(), group=alone)
    return model.state_dict(), own, dist.get_process_group_ranks(alone)


def monitored_barrier():
    dist.group.WORLD.monitored_barrier(timedelta(seconds=120), wait_all_ranks=True)
    dist.monitored_barrier(dist.new_group(backend="gloo"))


def start(backend):
    store = f"file://{os.getcwd()}/store-{next(STORES)}"
    dist.init_process_group(backend, store, timedelta(seconds=120), 2, RANK)
    if "gloo" in backend:
        GLOO_GROUPS.append(dist.group.WORLD)


def device_id():
    group = dist.new_group(device_id=torch.device("cuda", 0))  # naming a GPU does not touch it
    dist.all_reduce(total := mine(), group=group)
    return total


def backend_for_one_device(backend):
    start(f"cpu:{backend}")
    assert dist.get_backend_config() == f"cpu:{backend}"
    return asynchronous_checkpoint()


def accelerate(backend):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState
    from accelerate.utils import broadcast_object_list, gather_object

    start(backend)
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator, model = Accelerator(cpu=True), network()
    batches = torch.utils.data.DataLoader(torch.arange(28.0).view(7, 4), 2, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
    assert model.process_group.name() == backend
    seen = []
    for batch in batches:
        accelerator.backward(model(batch).sum())
        optimizer.step()
        seen.append(accelerator.gather_for_metrics(batch))
    accelerator.wait_for_everyone()
    shared = gather_object([RANK]), broadcast_object_list([RANK]), accelerator.reduce(mine())
    return model.state_dict(), seen, shared


def attempt(use, *args):
    try:
        return use(*args)
    except Exception:
        return RuntimeError(traceback.format_exc())


def results_on(backend):
    start(backend)
    results = {
        use.__name__: attempt(use)
        for use in (
            backend_object,
            checkpoint,
            asynchronous_checkpoint,
            state_broadcast_from_rank_0,
            zero_redundancy_optimizer,
            functional_collectives,
            differentiable_collectives,
            tensor_parallelism,
            subgroups,
            device_id,
            monitored_barrier,
            join_that_counts_the_remaining_ranks,
        )
    }
    dist.destroy_process_group()
    for use in (backend_for_one_device, accelerate):
        results[use.__name__] = attempt(use, backend)
        if dist.is_initialized():
            dist.destroy_process_group()
    return results


expected = results_on("gloo")
for name, result in results_on("shoal").items():
    try:
        for outcome in (expected[name], result):
            if isinstance(outcome, Exception):
                raise outcome
        torch.testing.assert_close(result, expected[name], rtol=0, atol=0)
        print(f"[{name}] matches")
    except Exception as error:
        print(f"[{name}] differs: {error}")
