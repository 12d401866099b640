"""Times Shoal against itself on 2 ranks, each pair in interleaved rounds: what torch's call path
costs, narrow floats, very large tensors, one shared output, and a root with two threads."""

import os
import re
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers "fake")

import shoal
from shoal._cli.measure import best_seconds
from shoal.testing import spawn

MIB = 1 << 20
ROUNDS = 15


def best(calls, repeats):
    """Each call's best round, in microseconds on the slower rank."""
    return [seconds * 1e6 for seconds in best_seconds(calls, ROUNDS, repeats)]


def reducing(size, dtype=torch.float32, group=None):
    tensor = torch.ones(size // dtype.itemsize, dtype=dtype)
    dist.all_reduce(tensor)
    assert tensor.eq(2).all()
    tensor.zero_()  # Which stays finite.
    return lambda: dist.all_reduce(tensor, group=group)


def gathering(part, output):
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(output, part.fill_(dist.get_rank()))
    assert torch.equal(output.view(2, -1).aminmax(dim=1).max, torch.arange(2.0))
    return lambda: gather(output, part)


def shared_kib():
    return int(re.findall(r"RssShmem:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(_rank):
    torch.set_num_threads(1)
    groups = [dist.new_group(backend=name) for name in ("shoal", "fake")]
    ours, fake = best([reducing(8, group=group) for group in groups], 2000)
    lines = [f"8 B all_reduce: {ours:.2f} us, and {fake:.2f} on torch's fake backend"]

    for size in (MIB, 16 * MIB, 64 * MIB):
        dtypes = torch.float32, torch.bfloat16, torch.float16
        full, *narrow = best([reducing(size, dtype) for dtype in dtypes], 64 * MIB // size)
        shares = " and ".join(f"{full / took:.0%}" for took in narrow)
        lines.append(f"{size // MIB} MiB: bfloat16 and float16 run at {shares} of float32's rate")

    before = shared_kib()
    small, large = best([reducing(64 * MIB), reducing(640 * MIB)], 1)
    lines.append(f"640 MiB takes {large / small:.1f} times as long as 64 MiB")
    lines.append(f"Shared memory grows by {shared_kib() - before} KiB for that")

    part = torch.empty(4 * MIB)
    outputs = torch.empty(8 * MIB), shoal.shared_tensor(8 * MIB)
    private, shared = best([gathering(part, output) for output in outputs], 4)
    lines.append(f"16 MiB parts gather {private / shared:.1f} times as fast into one shared output")
    return lines


def measure_threads(rank):
    """Only the root has threads. Its peer sleeps, so two cores are enough."""

    def reduce_with(threads, tensor):
        torch.set_num_threads(threads if rank == 0 else 1)
        dist.reduce(tensor, 0)

    lines = []
    for size in (4 * MIB, 64 * MIB):
        tensor = shoal.empty(size // 4).fill_(1)
        reduce_with(2, tensor)
        assert tensor.eq(2 if rank == 0 else 1).all()
        tensor.zero_()
        one, two = best([partial(reduce_with, n, tensor) for n in (1, 2)], 128 * MIB // size)
        lines.append(f"reduce of {size // MIB} MiB, shared: {one:.0f} us; {two:.0f} with 2 threads")
    return lines


if __name__ == "__main__":
    print(*spawn(measure, 2)[0], sep="\n")
    os.environ["SHOAL_THREADS"] = "2"
    print(*spawn(measure_threads, 2)[0], sep="\n")
