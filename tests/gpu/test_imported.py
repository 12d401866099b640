"""CUDA tensors that another process owns, imported by torch's IPC or by Shoal's."""

import os
import time

import gpus
import pytest
import torch
import torch.distributed as dist
from gpus import holding, keep_busy
from ranks import HANG_SECONDS, join, run_processes
from test_cuda import gather_into, on_each_route, routes_of, total, values

import shoal

on_each_sharer = pytest.mark.parametrize("sharer", ["shoal", "torch"])


def run_with_owner(placement, ipc, owner, body, folder):
    """Runs `owner(queues, hear_all)` beside ranks that run `body(rank, device, hear, say)`."""
    size = len(placement)
    if max(placement) >= gpus.COUNT:
        pytest.skip("needs more GPUs")
    fork = shoal.multiprocessing.get_context("fork")
    to_ranks, to_owner = [fork.Queue() for _ in placement], fork.Queue()

    def run(rank):
        os.environ["SHOAL_CUDA_IPC"] = str(int(ipc))
        if rank == size:
            return owner(to_ranks, lambda: [to_owner.get(timeout=HANG_SECONDS) for _ in placement])
        join(folder / "store", rank, size)
        torch.cuda.set_device(device := torch.device("cuda", placement[rank]))
        body(rank, device, lambda: to_ranks[rank].get(timeout=HANG_SECONDS), to_owner.put)
        if dist.is_initialized():
            dist.destroy_process_group()

    def run_and_flush(rank):
        run(rank)
        for queue in to_ranks if rank == size else [to_owner]:
            queue.close()
            queue.join_thread()

    run_processes(size + 1, run_and_flush)


@on_each_route
@on_each_sharer
def test_owner_sees_the_results_of_collectives(placement, ipc, route, sharer, tmp_path):
    size, empty = len(placement), shoal.empty if sharer == "shoal" else torch.empty

    def owner(queues, hear_all):
        kept = []
        for rank, gpu in enumerate(placement):
            torch.cuda.set_device(device := torch.device("cuda", gpu))
            tensor, source = empty(2, size + 1, 1000, device=device), values(rank).to(device)
            keep_busy(device)
            tensor[:, 0] = source  # The receiver must wait for this.
            queues[rank].put(tensor)
            kept.append(tensor)
        hear_all()
        expected = torch.stack([total(size), *map(values, range(size))])
        for tensor in kept:
            assert torch.equal(tensor.cpu(), torch.stack([expected] * 2))

    def body(rank, device, hear, say):
        tensor = hear()
        assert tensor.device == device and shoal.is_shared(tensor) == (sharer == "shoal")
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        for part, stream in zip(tensor, (main, side), strict=True):
            with torch.cuda.stream(stream):
                keep_busy(device, 0.05)
                gather_into(part[1:].view(-1), part[0])
                dist.all_reduce(part[0], async_op=True).wait()
        main.wait_stream(side)
        dist.barrier()
        assert routes_of("all_reduce") == routes_of("all_gather") == {route}
        del tensor, part
        dist.barrier()
        say(None)

    run_with_owner(placement, ipc, owner, body, tmp_path)


@gpus.only_double
@on_each_route
@on_each_sharer
def test_dropped_tensor_is_not_reused_under_a_queued_call(placement, ipc, route, sharer, tmp_path):
    size, empty = len(placement), shoal.empty if sharer == "shoal" else torch.empty
    devices = [torch.device("cuda", gpu) for gpu in placement]

    def owner(queues, hear_all):
        addresses = set()

        def overwrite_free_memory():
            torch.cuda.ipc_collect()
            for device in devices:
                torch.cuda.synchronize(device)
            fresh = [empty(1000, device=device).fill_(-1) for device in devices * 8]
            for device in devices:
                torch.cuda.synchronize(device)
            return addresses & {tensor.data_ptr() for tensor in fresh}

        for rank, device in enumerate(devices):
            torch.cuda.set_device(device)
            queues[rank].put(tensor := empty(1000, device=device).copy_(values(rank)))
            addresses.add(tensor.data_ptr())
        del tensor
        hear_all()
        reused_early = overwrite_free_memory()
        for queue in queues:
            queue.put(None)
        hear_all()
        assert not reused_early
        deadline = time.monotonic() + HANG_SECONDS
        while overwrite_free_memory() != addresses:
            assert time.monotonic() < deadline, "the memory never came back"

    def body(rank, device, hear, say):
        whole = torch.zeros(size * 1000, device=device)
        gather_into(whole, values(rank).to(device) * 0)  # A first call may wait for the stream.
        tensor, side = hear(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(side), holding(device):
            if route == "nccl":
                gather_into(whole, tensor)  # On the caller's stream, and with no Work to hold it.
            else:
                gather_into(whole, tensor, async_op=True)
            with torch.cuda.stream(torch.cuda.default_stream()):
                del tensor
                say(None)
                hear()
        side.synchronize()
        dist.all_reduce(torch.ones(1, device=device))
        assert torch.equal(whole.cpu(), torch.cat([values(peer) for peer in range(size)]))
        dist.destroy_process_group()
        torch.cuda.synchronize()
        shoal.empty_cache()
        say(None)

    run_with_owner(placement, ipc, owner, body, tmp_path)
