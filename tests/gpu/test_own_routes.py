"""Staging and the IPC kernel, beside streams, graphs and NCCL."""

import gpus
import pytest
import torch
import torch.distributed as dist
from gpus import holding, only_double, run_on_gpus
from ranks import run_processes
from test_cuda import needs_kernel, routes_of, total, values

import shoal


def test_staged_call_goes_in_chunks_and_counts_once():
    count = 3 << 19 | 1

    def body(rank, device):
        for _ in range(2):
            dist.all_reduce(x := values(rank, count).to(device), async_op=True).wait()
            assert torch.equal(x.cpu(), total(2, count))
        stats = shoal.stats()
        assert stats["operations"]["all_reduce"] == {"staged": {"calls": 2, "bytes": 8 * count}}
        assert 0 < stats["allocator"]["peak_allocated_bytes"] <= 8 << 20

    run_on_gpus((0, 0), body)


def test_staged_message_may_be_strided():
    def body(rank, device):
        x = values(rank, 10).to(device)
        dist.send(x[::2], 1) if rank == 0 else dist.recv(x[::2], 0)
        assert torch.equal(x.cpu()[::2], values(0, 10)[::2])
        assert torch.equal(x.cpu()[1::2], values(rank, 10)[1::2])

    run_on_gpus((0, 0), body)


def test_staged_call_may_be_sparse():
    def body(rank, device):
        dense = torch.tensor([[1.0, 2.0], [0, 0], [rank, rank]])
        x = dense.to_sparse(1).to(device)
        dist.all_reduce(x, async_op=True).wait()
        assert x.device == device and x.cpu().to_dense().tolist() == [[2, 4], [0, 0], [1, 1]]

    run_on_gpus((0, 0), body)


def test_staged_call_refuses_a_capture_and_leaves_it_whole():
    def body(rank, device):
        dist.all_reduce(x := torch.ones(2, device=device))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            x.add_(1)
            with pytest.raises(dist.DistBackendError, match="graph can't capture"):
                dist.all_reduce(x)
        graph.replay()
        dist.all_reduce(x)
        assert x.tolist() == [6, 6]

    run_on_gpus((0, 0), body)


@pytest.mark.skipif(gpus.COUNT < 2, reason="needs 2 GPUs")
def test_stray_first_call_on_one_gpu_is_not_silent(capfd):
    def body(rank, device):
        with pytest.raises(dist.DistBackendError, match=r"rank 1: this call is on GPU 1"):
            dist.broadcast(torch.ones(1, device=device), 0)
            dist.all_reduce(torch.ones(1, device=torch.device("cuda", rank)))

    run_on_gpus((0, 0), body)
    assert capfd.readouterr().err.count("rank 0 and rank 1 share a GPU") == 1


@needs_kernel
@only_double
def test_kernel_does_not_hold_back_the_stream_of_an_asynchronous_call():
    def body(rank, device):
        small, large = torch.ones(8, device=device), torch.ones(1 << 19, device=device)
        dist.all_reduce(small.clone())
        dist.all_reduce(large.clone())
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()), holding(device):
            first = dist.all_reduce(large, async_op=True)
            with torch.cuda.stream(compute := torch.cuda.Stream()):
                works = [dist.all_reduce(x, async_op=True) for x in (large[:8], small, large)]
            compute.synchronize()  # While NCCL's first call, and so the others, can't run.
        for work in (first, *works):
            work.wait()
        assert small.tolist() == [2] * 8 and large[6:10].tolist() == [8, 8, 4, 4]
        assert routes_of("all_reduce") == {"cuda_ipc", "nccl"}

    run_on_gpus((0, 1), body, ipc=True)


@needs_kernel
def test_call_that_was_warmed_up_on_the_kernel_can_be_captured():
    def body(rank, device):
        dist.all_reduce(x := torch.ones(2, device=device))
        assert routes_of("all_reduce") == {"cuda_ipc"} and routes_of("barrier") == {"nccl"}
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.all_reduce(x)
        graph.replay()
        dist.all_reduce(x)
        assert x.tolist() == [8, 8]

    run_on_gpus((0, 1), body, ipc=True)


@needs_kernel
def test_first_call_on_the_kernel_may_follow_a_pending_receive():
    def body(rank, device):
        message, x = torch.full((2,), rank).to(device), torch.ones(2, device=device)
        dist.send(message.clone(), 0) if rank == 1 else dist.recv(message.clone(), 1)  # Connects.
        work = dist.irecv(message, 1) if rank == 0 else None
        dist.all_reduce(x, async_op=True)
        (work or dist.isend(message, 0)).wait()
        assert message.tolist() == [1, 1]

    run_on_gpus((0, 1), body, ipc=True)


def test_block_that_is_dropped_in_a_capture_waits_for_its_end():
    def body(_):
        stream, x = torch.cuda.Stream(), torch.zeros(2, device="cuda")
        with torch.cuda.stream(stream):
            block = shoal.empty(1000, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            x.add_(1)
            del block
            assert shoal.stats()["allocator"]["allocated_bytes"] > 0
        graph.replay()
        assert x.tolist() == [1, 1]
        shoal.stats()
        stream.synchronize()
        assert shoal.stats()["allocator"]["allocated_bytes"] == 0

    run_processes(1, body)
