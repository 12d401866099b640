"""Collectives read Shoal's tensors where they lie, and DDP and FSDP2 can have such buffers."""

import os

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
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
        dist.all_gather_single(whole.view(-1), tensor)
        dist.all_gather(list(listed), tensor)
        dist.all_reduce(tensor)
        assert torch.equal(whole, inputs) and torch.equal(listed, inputs)
        assert torch.equal(tensor, inputs.sum(0))
        assert routes() == {"all_gather": {route: 2}, "all_reduce": {route: 1}}
        assert shoal.stats()["operations"]["all_reduce"][route]["bytes"] == tensor.nbytes

    run_ranks(RANKS, body)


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
