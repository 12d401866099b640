"""A call uses the memory that it was given, as it was when it was given."""

import gc
import os
import tempfile

import pytest
import torch
import torch.distributed as dist
from faults import Flags, when_blocked
from ranks import join, run_processes, run_ranks

import shoal

SIZE = 300_000  # Freed memory of this size is unmapped.

CALLS = {
    "all_reduce": lambda x, y: dist.all_reduce(x, async_op=True),
    "broadcast": lambda x, y: dist.broadcast(x, 1, async_op=True),
    "all_gather": lambda x, y: dist.all_gather(list(y), x, async_op=True),
    "reduce_scatter": lambda x, y: dist.reduce_scatter(x, list(y), async_op=True),
    "all_to_all": lambda x, y: dist.all_to_all_single(x, y[0], async_op=True),
    "send": lambda x, y: (dist.irecv if dist.get_rank() else dist.isend)(x, 1 - dist.get_rank()),
    "recv": lambda x, y: (dist.isend if dist.get_rank() else dist.irecv)(x, 1 - dist.get_rank()),
}
CHANGES = {
    "data": lambda x: setattr(x, "data", torch.full((7,), -1.0)),
    "set_": lambda x: x.set_(torch.full((7,), -1.0)),
    "layout": lambda x: x.as_strided_((2,), (5,)),
}


@pytest.mark.parametrize("name", CALLS)
def test_tensor_may_be_given_other_memory_after_the_call(name):
    flags = Flags()

    def body(rank):
        def operands(step):
            x = torch.arange(step * SIZE, dtype=torch.float32).add(rank)[::step].detach()
            return x, torch.arange(2.0 * SIZE).mul(rank + 1).view(2, SIZE)

        cases = [
            (c, step, keep) for c in CHANGES.values() for step, keep in [(1, 0), (1, 1), (2, 1)]
        ]
        for index, (change, step, keep) in enumerate(cases):
            expected = operands(step)
            CALLS[name](*expected).wait()
            if rank == 1:
                flags.wait(index)
            x, y = operands(step)
            original = x.detach() if keep else None
            earlier = dist.barrier(async_op=True)
            work = CALLS[name](x, y)
            if rank == 0:
                change(x)
                gc.collect()
                flags.set(index)
            assert earlier.wait() and work.wait()
            assert torch.equal(y, expected[1])
            if rank == 1 or keep:
                assert torch.equal(x if rank else original, expected[0])
            assert rank == 1 or len(x) == 2 or x.eq(-1).all()

    run_ranks(2, body)


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("name", CALLS)
def test_tensor_may_be_shared_while_its_call_is_pending(name, step):
    flags = Flags()

    def body(rank):
        def operands():
            x = torch.arange(step * SIZE, dtype=torch.float32).add(rank)[::step]
            return x, torch.arange(2.0 * SIZE).mul(rank + 1).view(2, SIZE)

        expected, (x, y) = operands(), operands()
        CALLS[name](*expected).wait()
        if rank == 1:
            flags.wait(0)
        work = CALLS[name](x, y)
        if rank == 0:
            if name != "send":  # Only a send lets it go on at once.
                when_blocked(lambda: flags.set(0))
            shoal.share_(x)
            shoal.share_(y)
            litter = [torch.full((step * SIZE,), -1.0) for _ in range(4)]
            flags.set(0)
            del litter
        work.wait()
        assert torch.equal(x, expected[0]) and torch.equal(y, expected[1])

    run_ranks(2, body)


def test_sparse_tensor_may_be_given_other_memory_or_be_reduced_twice():
    flags = Flags()

    def body(rank):
        if rank == 1:
            flags.wait(0)
        x, twice = torch.ones(3).to_sparse(), torch.ones(3).to_sparse()
        works = [dist.all_reduce(tensor, async_op=True) for tensor in (twice, twice, x)]
        if rank == 0:
            x.data = torch.full((3,), 50.0).to_sparse()
            flags.set(0)
        assert all(work.wait() for work in works)
        return twice.to_dense().tolist(), x.to_dense().tolist()

    assert run_ranks(2, body) == [([4] * 3, [50] * 3), ([4] * 3, [2] * 3)]


def test_storage_that_is_too_small_is_refused():
    def body(rank):
        for x in (torch.ones(SIZE), torch.ones(SIZE)[::2]):
            x.untyped_storage().resize_(8)
            with pytest.raises(dist.DistBackendError, match="too small"):
                dist.all_reduce(x)

    run_ranks(2, body)


def test_send_of_a_view_follows_the_current_stream():
    def body(rank):
        side = 1500
        if rank == 1:
            dist.recv(got := torch.zeros(side, side), 0)
            assert torch.equal(got, torch.arange(side * side).float().view(side, side).t())
            return
        tensor, filler = torch.zeros(side, side), torch.zeros(1 << 23)
        values = torch.arange(side * side).float().view(side, side)
        with shoal.stream_guard(shoal.Stream()):
            for _ in range(10):
                shoal.copy_(torch.empty_like(filler), filler)
            shoal.copy_(tensor, values)
            dist.send(tensor.t(), 1)

    run_ranks(2, body)


@pytest.mark.parametrize("side", [2, 700])
def test_ranks_may_all_pass_one_transposed_shared_tensor(side):
    def body(rank):
        view = shoal.shared_tensor((side, side)).t()
        for _ in range(200 if side < 100 else 10):
            if rank == 0:
                view.fill_(1)
            dist.barrier()
            dist.reduce(view, 1)
            assert view.eq(2).all()
            dist.all_reduce(view)
            assert view.eq(4).all()
            dist.barrier()

    run_ranks(2, body)


def coalesced_calls(bad):
    """Each changes `first` with its first tensors, and passes `bad(n)` of n elements last."""
    group = dist.group.WORLD
    band = dist.AllreduceCoalescedOptions()
    band.reduceOp = dist.ReduceOp.BAND
    ones = torch.ones
    return [
        lambda first: group.allreduce_coalesced([first, bad(4)]),
        lambda first: group.allgather_into_tensor_coalesced([first, bad(4)], [ones(2), ones(2)]),
        lambda first: group.allgather_into_tensor_coalesced([first, ones(5)], [ones(2), ones(2)]),
        lambda first: group.allgather_coalesced([[first, bad(2)]] * 2, [ones(4), ones(2)]),
        lambda first: group.reduce_scatter_tensor_coalesced(
            [first, bad(2)], [ones(8), ones(4)], dist.ReduceScatterOptions()
        ),
        lambda first: group.allreduce_coalesced([first.view(torch.int32), ones(4)], band),
    ]


def test_refused_coalesced_call_changes_no_tensor():
    def body(rank):
        for call in coalesced_calls(lambda count: torch.ones(1).expand(count)):
            first = torch.full((4,), 7.0 + rank)
            with pytest.raises(dist.DistBackendError):
                call(first).wait()
            assert first.eq(7 + rank).all()
        dist.barrier()

    run_ranks(2, body)


def test_coalesced_call_that_one_rank_refuses_changes_no_tensor():
    def body(rank):
        first, last = torch.ones(4), torch.ones(1).expand(4) if rank else torch.ones(4)
        with pytest.raises(dist.DistBackendError, match="disagree"):
            dist.group.WORLD.allreduce_coalesced([first, last]).wait()
        assert first.eq(1).all()

    run_ranks(2, body)


def test_lazy_views_are_written_under_the_debug_wrapper():
    with tempfile.TemporaryDirectory() as folder:

        def body(rank):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            dist.set_debug_level(dist.DebugLevel.DETAIL)
            join(os.path.join(folder, "store"), rank, 2)
            values = torch.tensor([1 + 2j, 3 - 4j])
            for view, sent in [
                (lambda t: t.conj(), values),
                (lambda t: t.conj().imag, values.real),
            ]:
                if rank == 0:
                    dist.group.WORLD.send([sent], 1, 0).wait()
                else:
                    dist.group.WORLD.recv([got := view(torch.zeros_like(values))], 0, 0).wait()
                    assert torch.equal(got, sent)
            dist.barrier()
            dist.destroy_process_group()

        run_processes(2, body)
