"""Collectives read Shoal's tensors where they lie, and DDP and FSDP2 can have such buffers."""

import os
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import join, run_processes, run_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from training import assert_same_weights, make_model, train

import shoal

RANKS = 3
COUNT = 100_003


def routes():
    """The calls of the world so far, by operation and route."""
    return {
        operation: {route: traffic["calls"] for route, traffic in by_route.items()}
        for operation, by_route in shoal.stats()["operations"].items()
    }


@pytest.mark.parametrize(
    ("private_ranks", "route"), [((), "in_place"), ((1,), "staged"), ((0, 1, 2), "staged")]
)
def test_stats_show_the_route(private_ranks, route):
    def body(rank):
        empty = torch.empty if rank in private_ranks else shoal.empty
        inputs = torch.arange(RANKS * COUNT).view(RANKS, COUNT)
        tensor = empty(COUNT, dtype=torch.int64).copy_(inputs[rank])
        whole, listed = (empty(RANKS, COUNT, dtype=torch.int64).zero_() for _ in range(2))
        dist.all_gather_into_tensor(whole.view(-1), tensor)
        dist.all_gather(list(listed), tensor)
        dist.all_reduce(tensor)
        assert torch.equal(whole, inputs) and torch.equal(listed, inputs)
        assert torch.equal(tensor, inputs.sum(0))
        assert routes() == {"all_gather": {route: 2}, "all_reduce": {route: 1}}
        assert shoal.stats()["operations"]["all_reduce"][route]["bytes"] == tensor.nbytes

    run_ranks(RANKS, body)


@pytest.mark.parametrize("machines", ["aa", "aaa", "aab", "baa"])
def test_no_rank_writes_a_common_tensor_after_another_has_returned(machines, tmp_path):
    size = len(machines)

    def body(rank):
        os.environ.update(SHOAL_MACHINE=machines[rank], GLOO_SOCKET_IFNAME="lo")
        join(tmp_path / "store", rank, size)
        neighbours = [r for r in range(size) if machines[r] == machines[rank]]
        sharers = dist.new_group([r for r in range(size) if machines[r] == "a"])
        for count in (4, 5000, 70_001):
            shape, mine = (size, count), torch.ones(count)
            alone = machines[rank] == "b"
            common = torch.zeros(shape) if alone else shoal.shared_tensor(shape, group=sharers)
            calls = [
                partial(dist.reduce, common[0], machines.rindex("a")),
                partial(dist.all_reduce, common[0]),
                partial(dist.broadcast, common[0], 0),
                partial(dist.all_gather_into_tensor, common.view(-1), mine),
                partial(dist.all_gather, list(common), mine),
                partial(dist.reduce_scatter_tensor, common[rank], common.view(-1)),
            ]
            for mark, call in enumerate(calls * 8):
                dist.barrier()
                call()
                if rank == neighbours[0]:
                    common.fill_(mark)
                dist.barrier()
                assert common.eq(mark).all(), (call.func.__name__, count)
        dist.destroy_process_group()

    run_processes(size, body)


def test_reduce_and_then_all_reduce_of_one_shared_tensor():
    def body(rank):
        x = shoal.shared_tensor(4)
        for attempt in range(100):
            x.fill_(1)
            dist.barrier()
            if rank != attempt % 2:
                time.sleep(0.001)  # The root is asleep by then, and so is the last to return.
            dist.reduce(x, attempt % 2)
            dist.all_reduce(x)
            assert x.tolist() == [4] * 4
            dist.barrier()

    run_ranks(2, body)


@pytest.mark.parametrize("disabled", ["0", "1"])
def test_ddp_trains_with_buckets_from_shoal(disabled):
    def body(rank):
        os.environ["DDP_DISABLE_COMM_MEM"] = disabled
        shared = []

        def hook(group, bucket):
            shared.append(shoal.is_shared(bucket.buffer()))
            return default_hooks.allreduce_hook(group, bucket)

        plain, hooked = DDP(make_model()), DDP(make_model())
        hooked.register_comm_hook(None, hook)
        for model in (plain, hooked):
            assert_same_weights(train(model, slice(rank, None, RANKS)), train(make_model()))
        assert set(shared) == {disabled == "0"}

    run_ranks(RANKS, body)


@pytest.mark.parametrize("enabled", [True, False])
def test_fsdp2_trains_with_buffers_from_shoal(enabled):
    def make_wide_model():  # Its shards are large enough to be read in place.
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(7, 4001), nn.Softmax(1), nn.Linear(4001, 5))

    def body(rank):
        model = fully_shard(make_wide_model(), mesh=init_device_mesh("cpu", (RANKS,)))
        model.set_allocate_memory_from_process_group_for_comm(enabled)
        train(model, slice(rank, None, RANKS))
        taken = {operation: set(by_route) for operation, by_route in routes().items()}
        expected = {"in_place" if enabled else "staged"}
        assert taken["all_gather"] == taken["reduce_scatter"] == expected
        assert_same_weights(model, train(make_wide_model()))

    run_ranks(RANKS, body)
