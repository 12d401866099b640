"""Under SHOAL_REPLACE_GLOO, CUDA tensors go through the host, as they do on Gloo."""

import os

import gpus
import pytest
import torch
import torch.distributed as dist
from ranks import run_processes

import _shoal_autoload
import shoal

SIZE = 3


def every_call(rank, device):
    def tensor(count=5):
        return (torch.arange(count) + 10.0 * rank).to(device)

    def parts():
        return [tensor() for _ in range(SIZE)]

    dist.all_reduce(summed := tensor(1 << 20 | 1))
    dist.all_reduce(largest := tensor(), dist.ReduceOp.MAX, async_op=True).wait()
    dist.broadcast(sent := tensor(), 1)
    dist.reduce(reduced := tensor(), 2)
    dist.all_gather(everyone := parts(), tensor())
    dist.gather(tensor(), (gathered := parts()) if rank == 0 else None, 0)
    dist.scatter(share := tensor(), parts() if rank == 1 else None, 1)
    exchanged = tensor(SIZE * (rank + 1))
    dist.all_to_all_single(exchanged, tensor(6), [rank + 1] * SIZE, [1, 2, 3])
    results = [summed[-3:], largest, sent, share, exchanged, *everyone]
    results += gathered if rank == 0 else [reduced] if rank == 2 else []
    return [result.tolist() for result in results]


def sparse_call(rank, device):
    x = torch.tensor([[1.0, 2.0], [0, 0], [rank, 0]]).to_sparse(1).to(device)
    dist.all_reduce(x)
    return x.device == device, x.cpu().to_dense().tolist()


@pytest.mark.parametrize("on_cpu", [(), (1,)], ids=["gpus", "mixed"])
@pytest.mark.parametrize("program", [every_call, sparse_call])
def test_results_are_those_of_gloo(program, on_cpu, tmp_path):
    def run(replace):
        def body(rank):
            os.environ.update(GLOO_SOCKET_IFNAME="lo", SHOAL_CUDA_IPC="1")
            if replace:
                os.environ["SHOAL_REPLACE_GLOO"] = "1"
                _shoal_autoload.load()
            store = dist.FileStore(str(tmp_path / str(replace)), SIZE)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=SIZE)
            device = torch.device("cpu" if rank in on_cpu else f"cuda:{rank % gpus.COUNT}")
            result = program(rank, device)
            if replace:
                routes = shoal.stats()["operations"].values()
                assert set().union(*routes) == {"staged"}
            dist.destroy_process_group()
            return result

        return run_processes(SIZE, body)

    assert run(replace=True) == run(replace=False)
