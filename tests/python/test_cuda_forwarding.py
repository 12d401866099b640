"""What reaches torch's NCCL backend, as seen by one that only records its calls."""

from datetime import timedelta

import gpus
import pytest
import torch
import torch.distributed as dist
from gpus import double, run_on_gpus
from test_cuda import gather_into, needs_kernel

import shoal

pytestmark = [gpus.needs_gpus, gpus.only_double]

scatter_from = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def reaching_nccl(call, *args, **options):
    double().take_calls()
    call(*args, **options)
    return double().take_calls()


def test_every_cuda_call_is_forwarded_whole():
    def body(rank, device):
        x, pair = torch.empty(2, device=device), list(torch.empty(2, 2, device=device))
        whole, at_root = torch.empty(4, device=device), pair if rank == 0 else None

        def coalesced(call, *args):
            with dist._coalescing_manager():
                call(*args)
                call(*args)

        for name, call, *args in [
            ("allreduce", dist.all_reduce, x),
            ("reduce", dist.reduce, x, 0),
            ("broadcast", dist.broadcast, x, 0),
            ("allgather", dist.all_gather, pair, x),
            ("gather", dist.gather, x, at_root, 0),
            ("scatter", dist.scatter, x, at_root, 0),
            ("reduce_scatter", dist.reduce_scatter, x, pair),
            ("alltoall", dist.all_to_all, pair, pair),
            ("_allgather_base", gather_into, whole, x),
            ("_reduce_scatter_base", scatter_from, x, whole),
            ("alltoall_base", dist.all_to_all_single, x, x),
            ("allreduce_coalesced", coalesced, dist.all_reduce, x),
            ("allgather_into_tensor_coalesced", coalesced, gather_into, whole, x),
            ("reduce_scatter_tensor_coalesced", coalesced, scatter_from, x, whole),
            ("send", dist.send, x, 1 - rank),
            ("recv", dist.recv, x, 1 - rank),
            ("barrier", dist.barrier),
        ]:
            assert reaching_nccl(call, *args) == [name]
        batch = [dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, x, 1 - rank)]
        assert reaching_nccl(dist.batch_isend_irecv, batch) == [
            "startCoalescing",
            "send",
            "recv",
            "endCoalescing",
        ]
        assert reaching_nccl(dist.all_reduce, on_cpu := torch.ones(1)) == [] and on_cpu == 2
        assert set(shoal.stats()["operations"]["all_reduce"]) == {"nccl", "staged"}
        backend = dist.group.WORLD._get_backend(device)
        assert (
            reaching_nccl(dist.group.WORLD.set_timeout, timedelta(seconds=7))[0]
            == "setTimeout 7000"
        )
        dist.barrier()
        dist.all_reduce(on_cpu)
        if rank == 0:
            assert reaching_nccl(dist.destroy_process_group) == ["shutdown"]
        else:
            dist.group.WORLD.set_timeout(timedelta(seconds=60))
            with pytest.raises(dist.DistBackendError):
                dist.all_reduce(on_cpu)
            assert reaching_nccl(backend.abort) == ["abort"]
            with pytest.raises(dist.DistBackendError):
                dist.all_reduce(x)
        assert gpus.contexts() == {device.index}

    run_on_gpus((2, 1), body)


def test_job_on_the_cpu_starts_neither_cuda_nor_nccl():
    def body(rank, _):
        x = shoal.share_(torch.ones(100_000))
        dist.all_reduce(x)
        dist.all_gather_object([None, None], rank)
        batch = [dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, x.clone(), 1 - rank)]
        works = dist.batch_isend_irecv(batch)
        assert [work.wait() for work in works] == [True, True]
        dist.barrier()
        dist.destroy_process_group()
        assert gpus.contexts() is None and double().take_calls() == []

    run_on_gpus((0, 1), body, ipc=True)


def test_pair_on_two_gpus_uses_nccl_though_the_group_cannot():
    def body(rank, device):
        x = torch.ones(2).to(device)
        if rank > 0:
            call = dist.send if rank == 1 else dist.recv
            assert reaching_nccl(call, x, 3 - rank) == [call.__name__]
        dist.barrier()
        assert reaching_nccl(dist.all_reduce, x) == reaching_nccl(dist.barrier) == []
        assert x.cpu().tolist() == [3, 3]

    run_on_gpus((0, 0, 1), body)


def test_ring_of_first_sends_does_not_wait_in_a_circle():
    def body(rank, device):
        assert reaching_nccl(dist.isend, torch.empty(2, device=device), (rank + 1) % 3) == ["send"]
        dist.barrier()

    run_on_gpus((0, 1, 2), body)


def test_shoals_block_is_kept_until_nccl_has_finished():
    def body(_, device):
        def allocated():
            shoal.current_stream(device).synchronize()
            return shoal.stats()["allocator"]["allocated_bytes"]

        dist.all_reduce(shoal.empty(1024, device=device), async_op=True)
        dist.all_reduce(torch.empty(1, device=device))
        assert allocated() == 4096
        double().finish_nccl()
        dist.all_reduce(torch.empty(1, device=device))
        allocated()
        assert allocated() == 0

    run_on_gpus((0,), body)


@needs_kernel
def test_ipc_takes_small_calls_and_follows_nccl():
    def body(rank, device):
        small, large = torch.ones(8).to(device), torch.empty(1 << 20, device=device)
        assert reaching_nccl(dist.irecv, large, 1 - rank) == ["recv"]
        assert reaching_nccl(dist.all_reduce, small) == []  # It does not wait for a lone message.
        assert reaching_nccl(dist.all_reduce, large, async_op=True) == ["allreduce"]
        assert reaching_nccl(dist.all_reduce, small, dist.ReduceOp.AVG) == ["synchronize"]
        assert reaching_nccl(dist.all_reduce, small, dist.ReduceOp.MAX) == ["allreduce"]
        assert small.cpu().tolist() == [2] * 8

    run_on_gpus((0, 1), body, ipc=True)
