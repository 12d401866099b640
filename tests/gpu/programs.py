"""Programs for four ranks with a GPU each. Each takes `(rank, device)`, and returns its results."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoints
from comparison import REWRITTEN
from torch import nn
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from training import batch, make_model, sgd

SIZE = 4
STEPS = 2
PROGRAMS = {}

gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
scatter_from = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def values(rank, device, count=8, dtype=torch.float32):
    return (torch.arange(count) % 5 + rank + 1).to(dtype).to(device)


def train(model, device, share=slice(None)):
    optimizer = sgd(model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        inputs, targets = (tensor.to(device) for tensor in batch(step, share))
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return model


def checked_weights(parameters):
    """They must be those of one process that trains on the whole batch."""
    weights = [
        (p.full_tensor() if isinstance(p, DTensor) else p).detach().cpu() for p in parameters
    ]
    torch.testing.assert_close(weights, list(train(make_model(), "cpu").parameters()))
    return weights


def objects_on_the_gpu():
    """Objects go by the CPU on "shoal", which would hide the other calls of a program's log."""
    return mock.patch.object(distributed_c10d, "_get_object_coll_device", lambda *_: "cuda")


@program
def barriers(rank, device):
    dist.barrier()
    dist.barrier(device_ids=[device.index])
    dist.barrier(async_op=True).wait()
    return []


@program
def every_collective(rank, device):
    results = []

    def fresh(count=8):
        results.append(values(rank, device, count))
        return results[-1]

    def parts(uneven=False):
        return [fresh(8 + peer * uneven) for peer in range(SIZE)]

    for later in (False, True):
        for call, *arguments in [
            (dist.all_reduce, fresh()),
            (dist.broadcast, fresh(), 1),
            (dist.reduce, fresh(), 2, dist.ReduceOp.MAX),
            (dist.all_gather, parts(), fresh()),
            (dist.all_gather, parts(uneven=True), fresh(8 + rank)),
            (gather_into, fresh(8 * SIZE), fresh()),
            (dist.gather, fresh(), parts() if rank == 3 else None, 3),
            (dist.scatter, fresh(), parts() if rank == 0 else None, 0),
            (dist.reduce_scatter, fresh(), parts()),
            (scatter_from, fresh(), fresh(8 * SIZE), dist.ReduceOp.AVG),
            (dist.all_to_all, parts(), parts()),
            (dist.all_to_all_single, fresh(), fresh()),
            (
                dist.all_to_all_single,
                fresh(10),
                fresh(4 * (rank + 1)),
                [1, 2, 3, 4],
                [rank + 1] * 4,
            ),
        ]:
            work = call(*arguments, async_op=later)
            assert not later or work.wait()
    if hasattr(dist, "gather_single"):
        dist.gather_single(fresh(), fresh(8 * SIZE) if rank == 1 else None, dst=1)
    assert torch.equal(results[0].cpu(), sum(values(peer, "cpu") for peer in range(SIZE)))
    return results


@program
def every_reduction(rank, device):
    results = []
    ops = dist.ReduceOp
    for dtype in (torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64):
        for op in (ops.SUM, ops.PRODUCT, ops.MIN):
            dist.all_reduce(x := values(rank, device, dtype=dtype), op)
            results.append(x)
    for factor in (0.5, torch.tensor([0.25], device=device)):
        dist.all_reduce(x := values(rank, device), dist._make_nccl_premul_sum(factor))
        results.append(x)
    return results


@program
def coalesced_collectives(rank, device):
    x, y, whole, part = (values(rank, device, count) for count in (8, 8, 8 * SIZE, 8))
    for window in (None, device):
        for call, *arguments in [(dist.all_reduce, x), (gather_into, whole, y)]:
            with dist._coalescing_manager(device=window, async_ops=True) as manager:
                call(*arguments)
                call(*[tensor.clone() for tensor in arguments])
            manager.wait()
    with dist._coalescing_manager():
        scatter_from(part, whole)
    return [x, whole, part]


@program
def messages(rank, device):
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
    lone, ring, own = (values(0, device, 20_000) for _ in range(3))
    if rank % 2 == 0:
        dist.send(values(rank, device, 20_000), after)
    else:
        dist.irecv(lone, before).wait()
    for peers, tensor in [((after, before), ring), ((rank, rank), own)]:
        sent = values(rank, device, 20_000)
        both = [dist.P2POp(dist.isend, sent, peers[0]), dist.P2POp(dist.irecv, tensor, peers[1])]
        for work in dist.batch_isend_irecv(both):
            work.wait()
    assert torch.equal(ring.cpu(), values(before, "cpu", 20_000))
    return [lone, ring, own]


@program
def functional_collectives(rank, device):
    x, world = values(rank, device), dist.group.WORLD
    results = [
        functional.all_reduce(x, "sum", world),
        functional.all_gather_tensor(x, 0, world),
        functional.reduce_scatter_tensor(x, "sum", 0, world),
        functional.all_to_all_single(x, None, None, world),
        functional.broadcast(x, 2, world),
        *functional.all_reduce_coalesced([x, x + 1], "max", world),
    ]
    return [result + 0 for result in results]


@program
def captured_graph(rank, device):
    x, factor = values(rank, device), torch.tensor([0.5], device=device)
    graph, scaled = torch.cuda.CUDAGraph(), dist._make_nccl_premul_sum(factor)
    dist.all_reduce(x.clone())
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        dist.all_reduce(y := x * 2, scaled)
        dist.all_reduce(y, async_op=True).wait()
    results = []
    for _ in range(2):
        x += 1
        graph.replay()
        results.append(y.cpu())
    assert torch.equal(results[1], SIZE * sum(values(peer + 2, "cpu") for peer in range(SIZE)))
    return results


@program
def subgroups(rank, device):
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 7
    groups = [dist.new_group([0, 1, 2], pg_options=options), dist.new_group([3, 1])]
    if dist.group.WORLD.bound_device_id:
        options.config.max_ctas = 5
        groups.append(dist.split_group(split_ranks=[[0, 2], [1]], pg_options=options))
        groups.append(dist.split_group(split_ranks=[[0, 3], [1, 2]]))
    results = []
    for group in groups:
        if isinstance(group, dist.ProcessGroup):
            dist.all_reduce(x := values(rank, device), group=group, async_op=True).wait()
            results.append(x.cpu())
            dist.destroy_process_group(group)
    return results


@program
def ddp(rank, device):
    model = nn.parallel.DistributedDataParallel(make_model().to(device), device_ids=[device.index])
    return checked_weights(train(model, device, slice(rank, None, SIZE)).parameters())


@program
def fsdp1(rank, device):
    model = FullyShardedDataParallel(make_model(), device_id=device, use_orig_params=True)
    train(model, device, slice(rank, None, SIZE))
    with model.state_dict_type(model, StateDictType.SHARDED_STATE_DICT), objects_on_the_gpu():
        shards = [s.tensor for value in model.state_dict().values() for s in value.local_shards()]
    assert all(shard.device == device for shard in shards)
    with model.summon_full_params(model):
        return checked_weights(model.parameters()) + shards


def sharded(device, *shape):
    names = ("replicas", "shards")[-len(shape) :]
    mesh, model = init_device_mesh("cuda", shape, mesh_dim_names=names), make_model().to(device)
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


@program
def fsdp2(rank, device):
    model = train(sharded(device, SIZE), device, slice(rank, None, SIZE))
    return checked_weights(model.parameters())


@program
def hsdp(rank, device):
    model = train(sharded(device, 2, 2), device, slice(rank, None, SIZE))
    return checked_weights(model.parameters())


@program
def tensor_parallelism(rank, device):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(make_model().to(device), init_device_mesh("cuda", (SIZE,)), plan)
    return checked_weights(train(model, device).parameters())


@program
def pipelines(rank, device):
    results = []
    for schedule in (ScheduleGPipe, Schedule1F1B):
        torch.manual_seed(rank)
        layer, inputs = nn.Linear(7, 7).to(device), batch(0)[0].to(device)
        stage = PipelineStage(layer, rank, SIZE, device)
        step = schedule(stage, SIZE, loss_fn=nn.functional.mse_loss).step
        with objects_on_the_gpu():
            step(inputs) if rank == 0 else step(target=inputs) if rank == SIZE - 1 else step()
        results.append(layer.weight.grad)
    return results


@program
def checkpoint(rank, device):
    saved, loaded = sharded(device, SIZE), sharded(device, SIZE)
    train(saved, device, slice(rank, None, SIZE))
    with objects_on_the_gpu():
        writer = checkpoints.FileSystemWriter("checkpoint", sync_files=False)
        checkpoints.save(saved.state_dict(), storage_writer=writer)
        checkpoints.load(state := loaded.state_dict(), checkpoint_id="checkpoint")
    loaded.load_state_dict(state)
    return checked_weights(loaded.parameters())


@program
def registered_buffers(rank, device):
    backend = dist.group.WORLD._get_backend(device)
    # The older backend has an allocator only for GPUs with multicast.
    has_allocator = backend.supports_tensor_alloc(device)
    pool = torch.cuda.MemPool(backend.mem_allocator if has_allocator or REWRITTEN else None)
    with torch.cuda.use_mem_pool(pool):
        x = values(rank, device)
    with contextlib.ExitStack() as stack:
        if dist.group.WORLD.bound_device_id:
            backend.register_mem_pool(pool)
            stack.callback(backend.deregister_mem_pool, pool)
        dist.all_reduce(x)
        return [x.cpu(), torch.tensor(has_allocator)]
