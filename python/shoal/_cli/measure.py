"""Times collectives through torch, with the contenders interleaved."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import shoal
from shoal._cli.workloads import OPERATIONS, Setting

_BATCH_SECONDS = 0.01


class Timing(NamedTuple):
    operation: str
    part_bytes: int
    contender: str
    microseconds: float


def measure(
    operations: Sequence[str], sizes: Sequence[int], contenders: Sequence[str], rounds: int
) -> list[Timing]:
    """Checks each result, then returns each contender's best round of the slowest rank's mean.

    Every rank of the default group calls this. A contender is a backend's name, or
    "shoal-shared" for Shoal on tensors from ``shoal.empty``.
    """
    torch.set_num_threads(1)
    groups = {name: dist.new_group(backend=name.partition("-")[0]) for name in contenders}
    cases = [(op, size) for op in operations for size in ([0] if op == "barrier" else sizes)]
    timings = []
    for done, (operation, size) in enumerate(cases):
        _show_progress(f"[{done + 1}/{len(cases)}] {operation} {format_size(size)}")
        calls = {}
        for name, group in groups.items():
            empty = shoal.empty if name == "shoal-shared" else torch.empty
            call, output, expected = OPERATIONS[operation].make(Setting(group, size // 4, empty))
            call()
            if expected is not None and name != "fake" and not torch.equal(output, expected):
                raise AssertionError(f"{name} gave a wrong result for {operation} of {size} bytes")
            calls[name] = call
        best = best_seconds(list(calls.values()), rounds)
        timings += [Timing(operation, size, n, s * 1e6) for n, s in zip(calls, best, strict=True)]
    _show_progress("")
    for group in groups.values():
        dist.destroy_process_group(group)
    return timings


def measure_on_rank(_rank: int, *arguments: Any) -> list[Timing]:
    """``measure``, for ``shoal.testing.spawn``."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    return measure(*arguments)


def best_seconds(
    calls: Sequence[Callable[[], Any]], rounds: int, repeats: int | None = None
) -> list[float]:
    """Each call's `mean_seconds` in its best round. The calls take turns, to meet the same noise.

    Without `repeats`, a turn lasts about 10 ms. All ranks must call this.
    """
    counts = [repeats or int(_BATCH_SECONDS / mean_seconds(call, 1)) + 1 for call in calls]
    took = [list(map(mean_seconds, calls, counts)) for _ in range(rounds)]
    return [min(times) for times in zip(*took, strict=True)]


def mean_seconds(call: Callable[[], Any], repeats: int) -> float:
    """The time of one call on the slowest rank. All ranks must call this."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    mean = torch.tensor((time.perf_counter() - start) / repeats, dtype=torch.float64)
    dist.all_reduce(mean, dist.ReduceOp.MAX)
    return mean.item()


def _show_progress(text: str) -> None:
    if dist.get_rank() != 0:
        return
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr, flush=True)


def format_size(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size > 0 and size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"
