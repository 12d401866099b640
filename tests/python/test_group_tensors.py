"""Shared tensors in a process group. Each test runs many checks, since starting ranks is slow."""

import os
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import shoal
import shoal.multiprocessing as mp
import shoal.testing
from shoal import _C, _group_tensors

RANKS = 3


def check_shared_tensor(rank, group=None):
    torch.manual_seed(0)
    random.seed(0)
    size, me = dist.get_world_size(group), dist.get_rank(group)
    first, second = (shoal.shared_tensor((size, 2), torch.int64, group) for _ in range(2))
    first[me] = me + 1
    dist.barrier(group)
    assert first[:, 1].tolist() == list(range(1, size + 1)) and not second.any()
    assert shoal.is_shared(first) and shoal.shared_tensor(0, group=group).shape == (0,)


def check_call_once(rank):
    calls = []

    def compute():
        calls.append(rank)
        return torch.arange(6.0, requires_grad=True).view(2, 3).t()

    result = shoal.call_once_and_share(compute, rank=1)
    assert calls == ([1] if rank == 1 else [])
    assert result.tolist() == [[0, 3], [1, 4], [2, 5]] and not result.requires_grad
    dist.barrier()
    result[rank] = -1
    dist.barrier()
    assert result.eq(-1).all()
    scalar = shoal.call_once_and_share(lambda: torch.tensor(2.0), (), torch.int8)
    assert scalar.dtype == torch.int8 and scalar.item() == 2


def check_failures_reach_every_rank(rank):
    with pytest.raises(RuntimeError, match="(?s)on rank 2.*ZeroDivisionError"):
        shoal.call_once_and_share(lambda: 1 / 0, rank=2)
    with pytest.raises(RuntimeError, match=r"shape \(3,\), not \(2, 2\)"):
        shoal.call_once_and_share(lambda: torch.ones(3), shape=(2, 2))
    with pytest.raises(RuntimeError, match="returned list"):
        shoal.call_once_and_share(list)
    with pytest.raises(ValueError, match="no rank 3"):
        shoal.call_once_and_share(list, rank=3)
    with pytest.raises(RuntimeError, match=r"disagree.*rank 2 called .* shape \(2,\)"):
        shoal.shared_tensor(rank)
    with pytest.raises(RuntimeError, match="(?s)on rank 1.*TypeError"):
        shoal.shared_tensor("wide" if rank == 1 else 1)
    with pytest.raises(RuntimeError, match=str(1 << 46)):
        shoal.shared_tensor(1 << 46, torch.uint8)


def check_one_copy_for_each_machine(rank):
    """Ranks 0 and 2 share a machine, and can't reach rank 1's."""
    addresses = [None] * RANKS
    dist.all_gather_object(addresses, _C.own_address())
    with (
        mock.patch.object(_C, "can_reach", lambda peer: addresses.index(peer) % 2 == rank % 2),
        mock.patch.object(_group_tensors, "_BROADCAST_BYTES", 100),
    ):
        results = [
            shoal.call_once_and_share(lambda: torch.arange(77), rank=source)
            for source in range(RANKS)
        ]
        assert all(torch.equal(result, torch.arange(77)) for result in results)
        results.append(shoal.shared_tensor(77))
    dist.barrier()
    for result in results:
        result[rank] = -1
    dist.barrier()
    for result in results:
        assert result[:RANKS].eq(-1).tolist() == [peer % 2 == rank % 2 for peer in range(RANKS)]


def check_other_groups(rank):
    pair, gloo = dist.new_group([1, 2]), dist.new_group(backend="gloo")
    if rank == 0:
        with pytest.raises(ValueError, match="not in the group"):
            shoal.shared_tensor(1, group=pair)
    else:
        check_shared_tensor(rank, pair)
        assert shoal.call_once_and_share(lambda: torch.tensor(rank), group=pair) == 1
    check_shared_tensor(rank, gloo)
    with pytest.raises(ValueError, match="Shoal group"):
        shoal.stats(gloo)


def check_any_mix_of_placements(rank):
    for count in (5, 300_001):
        pattern = torch.arange(count) % 1000
        for shared_ranks in range(1 << RANKS):
            place = shoal.share_ if shared_ranks >> rank & 1 else torch.clone
            tensor, gathered = place(pattern * (rank + 1)), place(pattern.repeat(RANKS))
            dist.all_gather(list(gathered.chunk(RANKS)), tensor)
            dist.all_reduce(tensor)
            assert torch.equal(gathered, torch.cat([pattern, pattern * 2, pattern * 3]))
            assert torch.equal(tensor, pattern * 6)

        common = shoal.call_once_and_share(pattern.clone)
        dist.all_reduce(common)
        dist.barrier()
        assert torch.equal(common, pattern * RANKS)

        output = shoal.shared_tensor(RANKS * count, torch.int64)
        dist.all_gather_into_tensor(output, pattern + rank)
        dist.barrier()
        assert torch.equal(output, torch.cat([pattern, pattern + 1, pattern + 2]))


def check_collective_follows_the_current_stream(rank):
    for async_op in (False, True):
        tensor = shoal.empty(1 << 20).zero_()
        with shoal.stream_guard(shoal.Stream()):
            for value in range(21):
                shoal.copy_(tensor, torch.tensor(value + rank))
            work = dist.all_reduce(tensor, async_op=async_op)
        if async_op:
            work.wait()
        assert tensor.eq(20 + 21 + 22).all()


def check_stats(rank):
    group = dist.new_group()
    for _ in range(2):
        dist.all_reduce(torch.ones(10), group=group)
    (routes,) = shoal.stats(group)["operations"].values()
    assert list(routes.values()) == [{"calls": 2, "bytes": 80}]
    assert len(shoal.stats()["operations"]) > 1


def check_ddp_and_fsdp2_take_their_buffers_from_shoal(rank):
    def allocations():
        return shoal.stats()["allocator"]["allocations"]

    def gradient(model, inputs):
        for _ in range(2):
            model.zero_grad()
            model(inputs).sum().backward()
        return next(model.parameters()).grad

    inputs = torch.full((1, 6), rank + 1.0)
    before = allocations()
    with mock.patch.dict(os.environ, DDP_DISABLE_COMM_MEM="0"):
        ddp = DistributedDataParallel(torch.nn.Linear(6, 3), gradient_as_bucket_view=True)
        ddp_gradient = gradient(ddp, inputs)
    assert allocations() > before and shoal.is_shared(ddp_gradient)
    torch.testing.assert_close(ddp_gradient, torch.full((3, 6), 2.0))

    sharded = fully_shard(torch.nn.Linear(6, 3), mesh=init_device_mesh("cpu", (RANKS,)))
    sharded.set_allocate_memory_from_process_group_for_comm(True)
    before = allocations()
    torch.testing.assert_close(gradient(sharded, inputs).to_local(), torch.full((1, 6), 2.0))
    assert allocations() > before


def run_checks(rank):
    check_shared_tensor(rank)
    check_call_once(rank)
    check_failures_reach_every_rank(rank)
    check_one_copy_for_each_machine(rank)
    check_other_groups(rank)
    check_any_mix_of_placements(rank)
    check_collective_follows_the_current_stream(rank)
    check_stats(rank)
    check_ddp_and_fsdp2_take_their_buffers_from_shoal(rank)


def test_in_a_group():
    shoal.testing.spawn(run_checks, RANKS)


def reduce_and_gather(rank, store, cases):
    dist.init_process_group("shoal", f"file://{store}", rank=rank, world_size=RANKS)
    for inputs, outputs, common in cases:
        dist.all_gather(list(outputs[rank]), inputs[rank])
        dist.all_reduce(inputs[rank])
        dist.all_reduce(common)
    dist.destroy_process_group()


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_parent_sees_its_ranks_results(method, tmp_path):
    cases = [
        (
            [share(torch.arange(count) + rank) for rank in range(RANKS)],
            [share(torch.zeros(RANKS, count, dtype=torch.int64)) for _ in range(RANKS)],
            share(torch.ones(count)),
        )
        for share in (shoal.share_, torch.Tensor.share_memory_)
        for count in (7, 200_003)
    ]
    ranks = [
        mp.get_context(method).Process(
            target=reduce_and_gather, args=(rank, tmp_path / "store", cases), daemon=True
        )
        for rank in range(RANKS)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
    assert [process.exitcode for process in ranks] == [0] * RANKS
    for inputs, outputs, common in cases:
        positions = torch.arange(len(common))
        assert all(torch.equal(tensor, 3 * positions + 3) for tensor in inputs)
        assert all(torch.equal(out, positions + torch.arange(RANKS)[:, None]) for out in outputs)
        assert common.eq(RANKS).all()
