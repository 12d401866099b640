"""CUDA tensors: their values on each route, their streams, and their sharing."""

import os
import signal
from pathlib import Path

import gpus
import pytest
import torch
import torch.distributed as dist
from gpus import keep_busy, run_on_gpus
from ranks import run_processes
from training import assert_same_weights, make_model, train

import shoal

GPU = torch.device("cuda", 0)
HAS_KERNEL = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/nvcc").exists() or gpus.REAL
needs_kernel = pytest.mark.skipif(not HAS_KERNEL, reason="built without nvcc")
gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)

ROUTES = [
    pytest.param((0, 0, 0), False, "staged", id="staged"),
    pytest.param((0, 0, 0), True, "cuda_ipc", id="ipc_on_one_gpu", marks=needs_kernel),
    pytest.param((1, 0), True, "cuda_ipc", id="ipc", marks=needs_kernel),
    pytest.param((0,), False, "nccl", id="nccl_alone"),
    pytest.param((1, 0), False, "nccl", id="nccl"),
]
on_each_route = pytest.mark.parametrize(("placement", "ipc", "route"), ROUTES)


def values(rank, count=1000, dtype=torch.float32):
    return ((torch.arange(count) * (rank + 1)) % 31).to(dtype)


def total(size, count=1000, dtype=torch.float32):
    return sum(values(rank, count, dtype) for rank in range(size))


def routes_of(operation):
    return set(shoal.stats()["operations"][operation])


def in_fresh_process(body):
    run_processes(1, lambda _: body())


@on_each_route
def test_all_reduce_and_all_gather(placement, ipc, route):
    size = len(placement)

    def body(rank, device):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            for count in (1, 1001, 70_001):
                dist.all_reduce(x := values(rank, count, dtype).to(device))
                assert torch.equal(x.cpu(), total(size, count, dtype))
        expected = torch.stack([values(r) for r in range(size)])
        whole, listed = (torch.empty(size, 1000, device=device) for _ in range(2))
        gather_into(whole.view(-1), values(rank).to(device))
        dist.all_gather(list(listed), values(rank).to(device), async_op=True).wait()
        assert torch.equal(whole.cpu(), expected) and torch.equal(listed.cpu(), expected)
        assert routes_of("all_reduce") == routes_of("all_gather") == {route}
        dist.all_reduce(on_cpu := values(rank))
        assert torch.equal(on_cpu, total(size))
        dist.barrier()

    run_on_gpus(placement, body, ipc)


@on_each_route
def test_calls_are_ordered_with_the_callers_streams(placement, ipc, route):
    def body(rank, device):
        writer, reader = shoal.Stream(device), shoal.Stream(device)
        source = values(rank).to(device)
        for finish in (lambda work: work.wait(), lambda work: work.get_future().wait()):
            tensor = torch.zeros(1000).to(device)
            with shoal.stream_guard(writer):
                keep_busy(device, 0.05 * (rank + 1))
                tensor.copy_(source)
                work = dist.all_reduce(tensor, async_op=True)
            with shoal.stream_guard(reader):
                finish(work)
                assert torch.equal(tensor.cpu(), total(len(placement)))
        assert routes_of("all_reduce") == {route}

    run_on_gpus(placement, body, ipc)


@pytest.mark.parametrize("ipc", [False, pytest.param(True, marks=needs_kernel)])
def test_ranks_on_one_gpu_have_every_operation(ipc):
    def body(rank, device):
        def on_gpu(*seeds):
            return torch.cat([values(seed, 5) for seed in seeds]).to(device)

        def check(tensor, *seeds):
            assert torch.equal(tensor.cpu(), on_gpu(*seeds).cpu())

        dist.broadcast(x := on_gpu(rank), 2)
        check(x, 2)
        dist.all_to_all_single(x := on_gpu(0, 0, 0), on_gpu(*range(3 * rank, 3 * rank + 3)))
        check(x, rank, 3 + rank, 6 + rank)
        dist.scatter(x := on_gpu(9), [on_gpu(r) for r in range(3)] if rank == 1 else None, 1)
        check(x, rank)
        dist.reduce_scatter(x, [on_gpu(rank) for _ in range(3)])
        assert torch.equal(x.cpu(), total(3, 5))

        strided = values(rank, 10).to(device)
        dist.all_reduce(strided[::2])
        assert torch.equal(strided.cpu()[::2], total(3, 10)[::2])
        assert torch.equal(strided.cpu()[1::2], values(rank, 10)[1::2])

        ring = [dist.P2POp(dist.isend, on_gpu(rank), (rank + 1) % 3)]
        ring.append(dist.P2POp(dist.irecv, x := on_gpu(9), (rank - 1) % 3))
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        check(x, (rank - 1) % 3)

    run_on_gpus((0, 0, 0), body, ipc)


def test_first_message_needs_no_third_rank():
    def body(rank, device):
        if rank == 0:
            dist.send(values(0).to(device), 1)
        if rank == 1:
            dist.recv(x := torch.empty(1000, device=device), 0)
            assert torch.equal(x.cpu(), values(0))
        dist.barrier()

    run_on_gpus((0, 0, 0), body)


@pytest.mark.parametrize("ipc", [False, pytest.param(True, marks=needs_kernel)])
@pytest.mark.parametrize("calls_before", [0, 1])
def test_death_and_disagreement_are_named(ipc, calls_before):
    def dying(rank, device):
        for _ in range(calls_before):
            dist.all_reduce(x := values(rank).to(device))
            x.cpu()
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError, match="rank 1 has died"):
            dist.all_reduce(values(rank).to(device))

    def disagreeing(rank, device):
        with pytest.raises(dist.DistBackendError, match=r"rank 1: all_reduce\(6 x float32"):
            dist.all_reduce(x := values(rank, 5 + rank).to(device))
        assert torch.equal(x.cpu(), values(rank, 5 + rank))

    run_on_gpus((0, 0), dying, ipc, killed=[1])
    run_on_gpus((0, 0), disagreeing, ipc)


def test_empty_and_share_make_device_and_pinned_tensors():
    def body():
        made = shoal.empty(3, 4, dtype=torch.int16, device="cuda")
        assert (made.device, made.shape, made.dtype) == (GPU, (3, 4), torch.int16)
        moved = values(1).to(GPU)
        view = moved[10:]
        assert not shoal.is_shared(moved)
        assert shoal.share_(moved) is moved and moved.device == GPU
        assert shoal.is_shared(made) and shoal.is_shared(view)
        assert torch.equal(view.cpu(), values(1)[10:])

        pinned = shoal.empty(1000, pin_memory=True)
        stream = shoal.Stream(GPU, priority=-1)
        with shoal.stream_guard(stream):
            assert shoal.current_stream(GPU) == stream and stream.device == GPU
            keep_busy(GPU)
            shoal.copy_(pinned, moved)
            (done := shoal.Event()).record()
        assert shoal.current_stream(GPU) != stream
        done.synchronize()
        assert pinned.is_cpu and shoal.is_shared(pinned) and torch.equal(pinned, values(1))
        assert pinned.is_pinned() and shoal.share_(torch.ones(9).pin_memory()).is_pinned()
        with pytest.raises(torch.OutOfMemoryError, match="on GPU 0"):
            shoal.empty(1 << 40, device=GPU)

    in_fresh_process(body)


@gpus.only_double
def test_full_gpu_gets_back_what_torch_has_cached():
    def body():
        most = torch.cuda.mem_get_info(GPU)[1] * 3 // 4
        torch.empty(most, dtype=torch.uint8, device=GPU)
        assert torch.cuda.memory_reserved(GPU) >= most
        assert shoal.empty(most, dtype=torch.uint8, device=GPU).numel() == most

    in_fresh_process(body)


def test_pinned_memory_is_not_reused_while_its_stream_may_be_copying_it():
    def body():
        pinned = shoal.empty(1000, pin_memory=True)
        address = pinned.data_ptr()
        keep_busy(GPU, 1)
        del pinned
        reused = shoal.empty(1000, pin_memory=True).data_ptr() == address
        assert not reused or shoal.current_stream(GPU).query()

    in_fresh_process(body)


def test_group_that_is_bound_to_a_gpu_splits(tmp_path):
    def body(rank, device):
        dist.destroy_process_group()
        store = shoal.FileStore(tmp_path / "store", 3)
        dist.init_process_group("shoal", store=store, rank=rank, world_size=3, device_id=device)
        pair = dist.new_group([0, 1])
        ranks = [1, 2] if rank > 0 else [0]
        split = dist.split_group(split_ranks=[[0], [1, 2]])
        dist.all_reduce(x := values(rank).to(device), group=split)
        assert torch.equal(x.cpu(), sum(map(values, ranks)))
        assert (pair == dist.GroupMember.NON_GROUP_MEMBER) == (rank == 2)

    run_on_gpus((0, 0, 0), body)


@pytest.mark.parametrize("recorded", [True, False])
def test_recorded_memory_is_reused_only_after_the_stream(recorded):
    def body():
        tensor = shoal.empty(1000, device=GPU).copy_(values(1))
        result, stream = torch.empty(1000, device=GPU), shoal.Stream(GPU)
        with shoal.stream_guard(stream):
            keep_busy(GPU, 1)
            result.copy_(tensor)
        if recorded:
            shoal.record_stream(tensor, stream)
        for harmless in (result, torch.empty(0, device=GPU), torch.ones(1)):
            shoal.record_stream(harmless, stream)
        address = tensor.data_ptr()
        del tensor
        shoal.current_stream(GPU).synchronize()
        reused = shoal.empty(1000, device=GPU).copy_(values(2)).data_ptr() == address
        if not stream.query():
            assert reused != recorded
        stream.synchronize()
        assert not recorded or torch.equal(result.cpu(), values(1))

    in_fresh_process(body)


@pytest.mark.parametrize(("placement", "ipc", "route"), ROUTES[:3])
def test_ddp_matches_one_process(placement, ipc, route):
    class OnGpu(torch.nn.Module):
        def __init__(self, device):
            super().__init__()
            self.inner, self.device = make_model().to(device), device

        def forward(self, batch):
            return self.inner(batch.to(self.device)).cpu()

    def body(rank, device):
        model = torch.nn.parallel.DistributedDataParallel(OnGpu(device))
        train(model, slice(rank, None, len(placement)))
        assert_same_weights(model.module.inner.cpu(), train(make_model()))
        assert route in routes_of("all_reduce")

    run_on_gpus(placement, body, ipc)
