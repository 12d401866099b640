"""Trains a small model with DDP on Shoal, and compares it with one process and with Gloo."""

import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shoal  # noqa: F401 (registers the backend; not needed from torch 2.14 on)

RANKS = 2
STEPS = 100


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 1))


def train(model: nn.Module, share: slice) -> float:
    """Trains on `share` of every batch, and returns the last loss."""
    data = torch.Generator().manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for _ in range(STEPS):
        inputs = torch.randn(64, 32, generator=data)[share]
        loss = nn.functional.mse_loss(model(inputs), inputs[:, :4].sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def all_reduce_microseconds(group: dist.ProcessGroup, size: int) -> float:
    tensor = torch.zeros(size // 4)
    dist.all_reduce(tensor, group=group)
    start = time.perf_counter()
    for _ in range(20):
        dist.all_reduce(tensor, group=group)
    return (time.perf_counter() - start) / 20 * 1e6


def run_rank(rank: int, store_file: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(
        "shoal", init_method=f"file://{store_file}", rank=rank, world_size=RANKS
    )

    model = DistributedDataParallel(make_model())
    loss = train(model, slice(rank, None, RANKS))
    alone = make_model()
    train(alone, slice(None))
    pairs = list(zip(model.parameters(), alone.parameters(), strict=True))
    for together, single in pairs:
        torch.testing.assert_close(together, single)
    if rank == 0:
        gap = max((together - single).abs().max().item() for together, single in pairs)
        print(f"DDP on {RANKS} ranks, {STEPS} steps: loss {loss:.4f}")
        print(f"The weights match single-process training (largest difference {gap:.1e}).\n")
        print(f"{'all_reduce':>10} {'Shoal':>10} {'Gloo':>10}")

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    groups = (dist.group.WORLD, dist.new_group(backend="gloo"))
    for label, size in (("8 B", 8), ("64 KiB", 64 << 10), ("1 MiB", 1 << 20)):
        rounds = [[all_reduce_microseconds(group, size) for group in groups] for _ in range(5)]
        ours, gloo = (statistics.median(times) for times in zip(*rounds, strict=True))
        if rank == 0:
            print(f"{label:>10} {ours:7.1f} us {gloo:7.0f} us   {gloo / ours:.0f} times as fast")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(run_rank, args=(os.path.join(folder, "store"),), nprocs=RANKS)
