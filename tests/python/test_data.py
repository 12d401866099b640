"""Values, dtypes and layouts that other backends get wrong or refuse."""

import os

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch.distributed import ReduceOp
from values import BIT_OPS, FLOAT8, FLOATS, REDUCIBLE, assert_same, ops_for, reduced, values


def test_every_dtype_with_every_reduction():
    def body(rank):
        for dtype in REDUCIBLE:
            for op in ops_for(dtype):
                inputs = [values((131,), dtype, peer) for peer in range(3)]
                tensor = inputs[rank].clone()
                dist.all_reduce(tensor, op)
                assert_same(tensor, reduced(inputs, op), (dtype, op))

    run_ranks(3, body)


def test_any_dtype_can_be_moved_also_when_strided():
    def body(rank):
        for dtype in [torch.bits8, torch.bits16, torch.float8_e8m0fnu, torch.complex32]:
            plain = {1: torch.int8, 2: torch.int16, 4: torch.int32}[dtype.itemsize]
            bits = values((20,), plain, rank)
            expected = bits.clone()
            expected[::2] = values((20,), plain, 1)[::2]
            options = dist.BroadcastOptions()
            options.rootRank = 1
            dist.group.WORLD.broadcast([bits.view(dtype)[::2]], options).wait()
            assert_same(bits, expected, dtype)

    run_ranks(2, body)


def test_meaningless_pair_raises_on_every_rank_and_the_group_goes_on():
    def body(rank):
        pairs = [(torch.float32, op) for op in BIT_OPS] + [(torch.bool, ReduceOp.AVG)]
        for dtype, op in pairs:
            tensor = torch.ones(3, dtype=dtype)
            with pytest.raises(dist.DistBackendError, match=f"{op.name} is not defined for"):
                dist.all_reduce(tensor, op)
            with pytest.raises(dist.DistBackendError, match=op.name):
                dist.all_reduce(tensor, op, async_op=True).wait()
            assert tensor.eq(1).all()
        tensor = torch.ones(3)
        dist.all_reduce(tensor)
        assert tensor.eq(2).all()

    run_ranks(2, body)


def test_premul_sum_takes_each_ranks_own_factor():
    def body(rank):
        for dtype in FLOATS:
            for factor in (rank + 0.5, torch.tensor([rank + 0.5])):
                tensor = torch.full((50_001,), rank + 1, dtype=dtype)
                dist.all_reduce(tensor, dist._make_nccl_premul_sum(factor))
                assert tensor.eq(0.5 * 1 + 1.5 * 2 + 2.5 * 3).all()

    run_ranks(3, body)


def test_min_and_max_keep_a_nan_from_any_rank():
    def body(rank):
        for dtype in FLOATS + FLOAT8:
            for op in (ReduceOp.MIN, ReduceOp.MAX):
                tensor = torch.ones(100)
                tensor[rank::4] = torch.nan
                tensor = tensor.to(dtype)
                dist.all_reduce(tensor, op)
                assert torch.equal(tensor.float().isnan(), torch.arange(100) % 4 < 3), dtype

    run_ranks(3, body)


def test_bits_do_not_depend_on_size_position_rank_or_denormal_mode():
    def body(rank):
        small = values((37,), torch.float32, rank) * torch.logspace(-44, 5, 37)
        expected = small.clone()
        dist.all_reduce(expected)
        assert 0 < expected[2].abs() < torch.finfo().tiny
        for count, at in [(37, 0), (5000, 4001), (700_001, 350_000), (700_001, 700_001 - 37)]:
            large = torch.zeros(count)
            large[at : at + 37] = small
            torch.set_flush_denormal(rank == 1)
            dist.all_reduce(large)
            torch.set_flush_denormal(False)
            assert torch.equal(large[at : at + 37].view(torch.int32), expected.view(torch.int32))
        return expected.view(torch.int32).tolist()

    first, *others = run_ranks(3, body)
    assert others == [first, first]


@pytest.mark.parametrize("count", [5, 400_001])
def test_all_ranks_pass_one_shared_tensor(count):
    ones = torch.ones(count).share_memory_()
    run_ranks(3, lambda rank: dist.all_reduce(ones))
    assert ones.eq(3).all()


def test_conjugate_and_negated_views():
    def body(rank):
        inputs = [values((9,), torch.complex64, peer) for peer in range(2)]
        for op, expected in [
            (ReduceOp.SUM, sum(inputs)),
            (ReduceOp.PRODUCT, inputs[0] * inputs[1]),
        ]:
            tensor = inputs[rank].conj().resolve_conj().conj() if rank else inputs[rank].clone()
            dist.group.WORLD.allreduce(tensor, op).wait()
            torch.testing.assert_close(tensor.resolve_conj(), expected)
        negated = inputs[rank].clone().conj().imag
        dist.all_reduce(negated)
        assert_same(negated.resolve_neg(), -sum(inputs).imag)

    run_ranks(2, body)


def test_lazy_views_reach_other_backends_resolved_as_before():
    def body(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        output = torch.empty(2)
        negated = torch.tensor([complex(0, rank + 1)]).conj().imag
        dist.all_gather_into_tensor(output, negated, dist.new_group(backend="gloo"))
        assert output.tolist() == [-1, -2]

    run_ranks(2, body)


def test_expanded_tensor_is_an_input_but_no_output():
    def body(rank):
        expanded = torch.tensor([rank + 1.0]).expand(4)
        output = torch.empty(8)
        dist.all_gather_into_tensor(output, expanded)
        assert output.tolist() == [1] * 4 + [2] * 4
        with pytest.raises(dist.DistBackendError, match="expanded"):
            dist.all_reduce(expanded)
        assert expanded.eq(rank + 1).all()

    run_ranks(2, body)


def test_unaligned_memory():
    def body(rank):
        for dtype in FLOATS:
            inputs = [values((40_003,), dtype, peer) for peer in range(2)]
            memory = bytearray(inputs[0].nbytes + 1)
            tensor = torch.frombuffer(memory, dtype=dtype, offset=1, count=40_003)
            tensor.view(torch.uint8).copy_(inputs[rank].view(torch.uint8))
            dist.all_reduce(tensor)
            assert_same(tensor.view(torch.uint8), reduced(inputs, ReduceOp.SUM).view(torch.uint8))

    run_ranks(2, body)


def test_tensors_that_are_not_plain_cpu_memory_raise():
    def body(rank):
        freed = torch.ones(4)
        freed.untyped_storage().resize_(0)
        for tensor, reason in [(freed, "no memory"), (torch.eye(2).to_sparse(), "not dense")]:
            with pytest.raises((dist.DistBackendError, NotImplementedError)) as raised:
                dist.broadcast(tensor, 0)
            assert reason in str(raised.value) or "SparseCPU" in str(raised.value)

    run_ranks(2, body)


def test_inference_mode_and_autograd_leaves():
    def body(rank):
        for async_op in (False, True):
            with torch.inference_mode():
                made_inside = torch.ones(4, 2)
                works = [dist.all_reduce(made_inside[:, 0], async_op=async_op)]
            leaf = torch.ones(2, 3).t().requires_grad_()
            works.append(dist.all_reduce(leaf, async_op=async_op))
            for work in filter(None, works):
                work.wait()
            assert made_inside.tolist() == [[2, 1]] * 4
            assert leaf.eq(2).all() and leaf.is_leaf

    run_ranks(2, body)


def test_more_than_2_to_the_31_elements():
    count = 2**31 + 77
    places = [0, 2**31 - 1, 2**31, count - 1]

    def body(rank):
        tensor = torch.full((count,), rank + 1, dtype=torch.uint8)
        tensor[places] = torch.tensor([10, 20, 30, 40], dtype=torch.uint8) + rank
        dist.all_reduce(tensor)
        assert tensor[places].tolist() == [21, 41, 61, 81]
        tensor[places] = 3
        assert [bound.item() for bound in tensor.aminmax()] == [3, 3]
        for move in (
            lambda: dist.broadcast(tensor, 0),
            lambda: [dist.send, dist.recv][rank](tensor, 1 - rank),
        ):
            tensor[places] = 7 + rank
            move()
            assert tensor[places].eq(7).all()

    run_ranks(2, body)
