"""``python -m shoal bench``"""

import argparse
import importlib.util
import json
import os
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch.distributed as dist

from shoal._cli.measure import Timing, format_size, measure, measure_on_rank
from shoal._cli.plot import plot
from shoal._cli.workloads import OPERATIONS
from shoal.testing import spawn

SIZES = [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20]


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Checks and times collectives on float32 tensors. Under torchrun it uses the job's ranks."
    )
    add = parser.add_argument
    add("--ranks", type=_positive, default=2, help="how many to start (default: 2)")
    add(
        "--ops",
        nargs="+",
        type=_parse_operations,
        default=[["all_reduce", "all_gather"]],
        metavar="OP",
        help=f"of {', '.join(OPERATIONS)} (default: the first two)",
    )
    add(
        "--sizes",
        nargs="+",
        type=_parse_sizes,
        default=[SIZES],
        metavar="SIZE",
        help="of one rank's part, such as 8, 4K, 1.5MiB or 1e6 (default: 8 B to 64 MiB)",
    )
    add("--compare", choices=["gloo"], help="time this backend too, in interleaved rounds")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--plot", type=_chart_path, metavar="FILE", help="draw a chart (needs matplotlib)")
    parser.set_defaults(run=_run)


def parse_size(text: str) -> int:
    number = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?"
    match = re.fullmatch(rf"({number}) ?(?:([kmg])i?)?b?", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 8, 4K, 1.5MiB or 1e6")
    size = Fraction(match[1]) * (1 << 10 * " kmg".index(match[2] or " "))
    if size == 0 or size % 4 != 0:
        raise argparse.ArgumentTypeError(
            f"{text!r} is {float(size):.12g} bytes, but a size must be a positive multiple of 4, "
            "to hold float32 elements"
        )
    return int(size)


def _split_at_commas(text: str) -> list[str]:
    return text.removesuffix(",").split(",")


def _parse_sizes(text: str) -> list[int]:
    return [parse_size(size) for size in _split_at_commas(text)]


def _parse_operations(text: str) -> list[str]:
    names = [name.strip() for name in _split_at_commas(text)]
    for name in names:
        if name not in OPERATIONS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(OPERATIONS)}")
    return names


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return int(text)


def _chart_path(path: str) -> str:
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("a chart needs `pip install matplotlib`")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise argparse.ArgumentTypeError(f"the folder of {path!r} does not exist")
    return path


def _run(options: argparse.Namespace) -> int:
    operations = [name for names in options.ops for name in names]
    sizes = [size for listed in options.sizes for size in listed]
    arguments = operations, sizes, ["shoal", *filter(None, [options.compare])], 5
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        dist.init_process_group("shoal")
        rank, ranks, timings = dist.get_rank(), dist.get_world_size(), measure(*arguments)
        dist.destroy_process_group()
        if rank != 0:
            return 0
    else:
        ranks = options.ranks
        timings = spawn(measure_on_rank, ranks, *arguments, timeout=24 * 3600)[0]
    rows = _rows(timings, ranks)
    print(json.dumps(rows, indent=1) if options.json else _table(rows, options.compare))
    if options.plot:
        plot(timings, f"{ranks} ranks, float32, by the size of one rank's part", options.plot)
    return 0


def _rows(timings: Sequence[Timing], ranks: int) -> list[dict[str, Any]]:
    rows = []
    for timing in timings:
        operation = OPERATIONS[timing.operation]
        size = timing.part_bytes * operation.parts(ranks)
        bandwidth = size / timing.microseconds / 1e3
        rows.append(
            {
                "operation": timing.operation,
                "backend": timing.contender,
                "ranks": ranks,
                "part_bytes": timing.part_bytes,
                "size_bytes": size,  # As nccl-tests counts it, and as the bandwidths do.
                "time_us": timing.microseconds,
                "algbw_GBps": bandwidth,
                "busbw_GBps": bandwidth * operation.bus_factor(ranks),
            }
        )
    return rows


def _table(rows: Sequence[dict[str, Any]], peer: str | None) -> str:
    lines = [
        f"{'operation':<15}{'size':>9}{'time (us)':>12}{'algbw (GB/s)':>14}{'busbw (GB/s)':>14}"
    ]
    if peer:
        lines[0] += f"{peer + ' (us)':>12}{'speed-up':>10}"
    ours = 0.0
    for row in rows:
        if row["backend"] == "shoal":
            ours = row["time_us"]
            lines.append(
                f"{row['operation']:<15}{format_size(row['part_bytes']):>9}{ours:12.1f}"
                f"{row['algbw_GBps']:14.2f}{row['busbw_GBps']:14.2f}"
            )
        else:
            lines[-1] += f"{row['time_us']:12.1f}{row['time_us'] / ours:9.1f}x"
    lines.append("A size is that of one rank's part. Bandwidths count bytes as nccl-tests does.")
    return "\n".join(lines)
