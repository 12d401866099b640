"""Times the watching of calls that go to NCCL. This file is collected only when it is named:

make test-gpu-sim ARGS="-o python_files=time_forwarding.py -s"
"""

import statistics
import threading
import time

import pytest
import torch
import torch.distributed as dist
from gpus import holding, run_on_gpus
from test_faults import die, run_to_the_end

ROUNDS, CALLS = 200, 50


def microseconds(group, x, options):
    tensors = [x]
    with holding(x.device):
        start = time.thread_time_ns()
        for _ in range(CALLS):
            group.allreduce(tensors, options)
        took = time.thread_time_ns() - start
    torch.cuda.synchronize()
    return took / CALLS / 1000


def test_added_time():
    """One rank makes the same small call on both backends by turns. The time is its thread's."""

    def body(_, device):
        groups = dist.new_group(backend="nccl"), dist.new_group(backend="shoal")
        x, options = torch.ones(2, device=device), dist.AllreduceOptions()
        options.asyncOp = False
        for group in groups:
            dist.all_reduce(x, group=group)
        for name, stream in (("default", None), ("side", torch.cuda.Stream())):
            with torch.cuda.stream(stream):
                times = [[microseconds(g, x, options) for g in groups] for _ in range(ROUNDS)]
            nccl = statistics.median(nccl for nccl, _ in times)
            added = statistics.median(shoal - nccl for nccl, shoal in times)
            print(f"\n{name} stream: {nccl:.2f} us on nccl, and {added:.2f} us more on shoal")
        assert x.tolist() == [1, 1]

    run_on_gpus((0,), body)


@pytest.mark.parametrize("machines", [(0, 0, 0), (0, 0, 1)], ids=["one", "two"])
@pytest.mark.parametrize("fault", ["death", "death_in_call", "disagreement"])
def test_delay(fault, machines):
    """Each rank writes the time every 10 ms, which shows when it spoke and when it ended."""

    def tell_time():
        start = time.monotonic()
        while True:
            print(f"@{time.monotonic() - start:.2f}")
            time.sleep(0.01)

    def body(rank, x):
        threading.Thread(target=tell_time, daemon=True).start()
        if rank == 2 and fault == "death":
            die()
        if rank == 2 and fault == "death_in_call":
            with holding(x.device):
                dist.all_reduce(x)
                die()
        dist.all_reduce(x[: 3 if rank == 2 else 4])
        time.sleep(10)

    def last_time(text):
        return float(text.rpartition("@")[2][:4])

    outputs = [output for status, output in run_to_the_end(body, machines) if status == 1]
    named = max(last_time(output.partition("shoal: ")[0]) for output in outputs)
    print(
        f"\n{fault} {machines}: named after {named} s, ended after {max(map(last_time, outputs))} s"
    )
    assert len(outputs) == (3 if fault == "disagreement" else 2)
