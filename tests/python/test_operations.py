"""The forms of torch's calls that the random trials do not reach."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch.distributed import ReduceOp
from torch.distributed.distributed_c10d import _coalescing_manager
from values import assert_same, reduced, values

SHAPES = [(3,), (0,), (2, 5), (70_001,)]


def several(*key):
    return [values(shape, torch.float32, *key) for shape in SHAPES]


def test_coalesced_forms():
    def body(rank):
        by_tensor = list(zip(*(several(peer) for peer in range(3)), strict=True))
        tensors = several(rank)
        dist.all_reduce_coalesced(tensors, ReduceOp.MAX, async_op=True).wait()
        for tensor, inputs in zip(tensors, by_tensor, strict=True):
            assert_same(tensor, reduced(inputs, ReduceOp.MAX))

        outputs = [several(-1) for _ in range(3)]
        dist.all_gather_coalesced(outputs, several(rank))
        torch.testing.assert_close(outputs, [several(peer) for peer in range(3)], rtol=0, atol=0)

    run_ranks(3, body)


@pytest.mark.parametrize("device", [None, torch.device("cpu")])
@pytest.mark.parametrize("async_ops", [False, True])
def test_coalescing_manager(device, async_ops):
    def coalesce(call, *lists):
        with _coalescing_manager(device=device, async_ops=async_ops) as manager:
            for arguments in zip(*lists, strict=True):
                call(*arguments)
        manager.wait()

    def body(rank):
        stacks = [torch.stack(pair) for pair in zip(several(0), several(1), strict=True)]
        sums, gathered, scattered = several(rank), [torch.empty_like(x) for x in stacks], several(9)
        coalesce(dist.all_reduce, sums)
        coalesce(dist.all_gather_into_tensor, gathered, several(rank))
        coalesce(dist.reduce_scatter_tensor, scattered, stacks)
        for i, stack in enumerate(stacks):
            assert_same(sums[i], stack[0] + stack[1])
            assert_same(gathered[i], stack)
            assert_same(scattered[i], 2 * stack[rank])

    run_ranks(2, body)


def test_coalesced_disagreement_on_a_later_tensor_changes_none():
    def body(rank):
        tensors = [torch.ones(3), torch.ones(4 + rank)]
        with pytest.raises(dist.DistBackendError, match="disagree"):
            dist.all_reduce_coalesced(tensors)
        assert all(tensor.eq(1).all() for tensor in tensors)

    run_ranks(2, body)


def test_all_gather_in_place_and_into_another_shape():
    def body(rank):
        whole = torch.zeros(3, 50_000)
        whole[rank] = rank + 1
        dist.all_gather_into_tensor(whole.view(1, -1), whole[rank])
        assert_same(whole, torch.arange(1.0, 4).view(3, 1).expand_as(whole))

    run_ranks(3, body)


def test_all_to_all_single_with_equal_splits_and_with_bad_ones():
    def body(rank):
        output = torch.empty(6, dtype=torch.int64)
        dist.all_to_all_single(output, torch.arange(6) + 10 * rank)
        assert output.tolist() == [10 * peer + 2 * rank + i for peer in range(3) for i in range(2)]
        for splits, reason in [
            ([2, 2, 3], "add up"),
            ([3, 3], "2 entries"),
            ([7, -1, 0], "add up"),
        ]:
            with pytest.raises(dist.DistBackendError, match=reason):
                dist.all_to_all_single(output, torch.arange(6), splits, splits)

    run_ranks(3, body)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_sparse_all_reduce(dtype):
    def sparse(rank):
        # With duplicates, and with no rows at all on rank 0.
        rows = torch.tensor([[(rank + i * i) % 5 for i in range(3 * rank)]], dtype=torch.int64)
        return torch.sparse_coo_tensor(
            rows, values((3 * rank, 2), torch.int8, rank).to(dtype) // 8, (6, 2)
        )

    def body(rank):
        for op in (ReduceOp.SUM, ReduceOp.AVG):
            tensor = sparse(rank)
            (result,) = dist.all_reduce(tensor, op, async_op=True).get_future().wait()
            expected = reduced([sparse(peer).to_dense() for peer in range(3)], op)
            assert tensor.is_coalesced()
            assert_same(tensor.to_dense(), expected)
            assert_same(result.to_dense(), expected)
        with pytest.raises(dist.DistBackendError, match="SUM or AVG"):
            dist.all_reduce(sparse(rank), ReduceOp.MAX)
        with pytest.raises(dist.DistBackendError, match="disagree"):
            dist.all_reduce(torch.ones(2 + rank).to_sparse())

    run_ranks(3, body)


def test_object_collectives():
    def body(rank):
        objects = [{"rank": peer, "text": "x" * 1000 * peer} for peer in range(3)]
        got = [None] * 3
        dist.all_gather_object(got, objects[rank])
        assert got == objects
        got = [None] * 3 if rank == 1 else None
        dist.gather_object(objects[rank], got, dst=1)
        assert got == (objects if rank == 1 else None)
        got = [None]
        dist.scatter_object_list(got, objects if rank == 2 else None, src=2)
        assert got == [objects[rank]]
        dist.broadcast_object_list(got, src=1)
        assert got == [objects[1]]
        dist.send_object_list([objects[rank]], (rank + 1) % 3)
        dist.recv_object_list(got, (rank - 1) % 3)
        assert got == [objects[rank - 1]]

    run_ranks(3, body)


def test_barrier_takes_device_ids_and_a_future():
    def body(rank):
        dist.barrier(device_ids=[rank])
        assert dist.barrier(async_op=True).get_future().wait() == []

    run_ranks(2, body)


def test_monitored_barrier_names_the_late_ranks():
    def body(rank):
        dist.monitored_barrier()
        side = dist.new_group()
        if rank in (0, 2):
            with pytest.raises(dist.DistBackendError, match="Ranks 1, 3 .*rank 1, rank 3"):
                dist.monitored_barrier(timeout=timedelta(seconds=3), wait_all_ranks=True)
        dist.barrier(side)

    run_ranks(4, body)


def test_profiler_shows_each_call_by_name():
    def body(rank):
        tensor = torch.ones(6)
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(tensor)
            dist.all_reduce(tensor, async_op=True).wait()
            dist.all_gather_into_tensor(torch.empty(12), tensor)
            dist.broadcast(tensor, 0)
            dist.barrier()
            [dist.send, dist.recv][rank](tensor, 1 - rank)
        events = [event for event in profile.events() if event.name.startswith("shoal:")]
        names = ["all_reduce", "all_reduce", "all_gather", "broadcast", "barrier"]
        assert [e.name[6:] for e in events] == [*names, ["send", "recv"][rank]]
        assert events[0].input_shapes == [[6]]

    run_ranks(2, body)
