"""Times all_reduce beside DeepSpeed's shared-memory one for CPUs, and prints a Markdown table.

Each is timed through the function that its users call, and as the bare operator under that.
DeepSpeed compiles its operator on first use, which needs ninja.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from beside_mpi import SIZES, format_size, format_time, parse_size, print_table

from shoal._cli.measure import best_seconds
from shoal.testing import spawn


def measure(rank, sizes, rounds):
    import deepspeed.comm

    torch.set_num_threads(1)
    deepspeed.comm.init_distributed("gloo")
    if getattr(deepspeed.comm.comm.cdb, "shm_vector_kernel_level", 1) < 1:
        raise RuntimeError("DeepSpeed's operator needs AVX2")
    ranks = dist.get_world_size()
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    blocking = dist.AllreduceOptions()
    blocking.asyncOp = False
    operator = torch.ops.deepspeed.inference_all_reduce_.default
    contenders = {
        "`dist.all_reduce` on Shoal": dist.all_reduce,
        "`deepspeed.comm.inference_all_reduce`": deepspeed.comm.inference_all_reduce,
        "Shoal's `Backend.allreduce`": lambda x: backend.allreduce([x], blocking),
        "DeepSpeed's operator": operator,
    }
    rows = {name: [] for name in contenders}
    for size in sizes:
        tensor = torch.empty(size // 4)
        for name, call in contenders.items():
            call(tensor.fill_(rank + 1))
            assert tensor.eq(ranks * (ranks + 1) // 2).all(), f"{name} is wrong"
        tensor.zero_()
        calls = [lambda call=call, x=tensor: call(x) for call in contenders.values()]
        for row, seconds in zip(rows.values(), best_seconds(calls, rounds), strict=True):
            row.append(format_time(seconds * 1e6))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--sizes", nargs="+", type=parse_size, default=SIZES)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    # DeepSpeed names its files in /dev/shm after the address and the port, and leaves them there.
    job = {"MASTER_ADDR": "shoal-bench", "MASTER_PORT": str(os.getpid())}
    os.environ.update(job, DS_ACCELERATOR="cpu", LOCAL_SIZE=str(options.ranks))
    try:
        rows = spawn(measure, options.ranks, options.sizes, options.rounds, timeout=1800)[0]
    finally:
        for file in Path("/dev/shm").glob(f"deepspeed_*_{'_'.join(job.values())}_*"):
            file.unlink()
    heads = [format_size(size) for size in options.sizes]
    print_table(f"{options.ranks} ranks, float32: microseconds", heads, rows)


if __name__ == "__main__":
    main()
