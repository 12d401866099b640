"""Times all_reduce between two hosts, with Shoal and with Gloo, and counts the bytes that it sends.

The hosts are network namespaces joined by veth, each with its own half of this machine's cores.
Making them takes root, or `unshare --map-root-user --net`.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from shoal._cli.measure import mean_seconds

sys.path.append(str(Path(__file__).parents[1] / "tests" / "python"))
from hosts import Hosts, bytes_sent
from ranks import join, run_processes

# The calls in one timed batch, by size in bytes.
CALLS = {4 << 10: 50, 1 << 20: 10, 16 << 20: 2}


def time_batch(tensor: torch.Tensor, group: dist.ProcessGroup | None) -> tuple[float, float]:
    """Returns the slowest rank's seconds for a call, and the most tensors that a host sent."""
    calls = CALLS[tensor.nbytes]
    dist.barrier()
    sent = bytes_sent()
    seconds = mean_seconds(lambda: dist.all_reduce(tensor, group=group), calls)
    worst = torch.tensor([seconds, (bytes_sent() - sent) / tensor.nbytes], dtype=torch.float64)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return worst[0].item(), worst[1].item() / calls


def measure(ranks_a_host: int, batches: int, pin: bool, gbit: float | None) -> list[str]:
    """Returns a row of the table for each size."""
    size = 2 * ranks_a_host
    cores = sorted(os.sched_getaffinity(0))

    def body(rank: int) -> list[str]:
        host = rank // ranks_a_host
        hosts.enter(host)
        if gbit and rank % ranks_a_host == 0:
            shaping = f"tc qdisc add dev eth0 root tbf rate {gbit}gbit burst 256kb latency 20ms"
            path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
            subprocess.run(shaping.split(), check=True, env=os.environ | {"PATH": path})
        if pin and len(cores) > 1:
            os.sched_setaffinity(0, cores[host::2])
        join(os.path.join(folder, "store"), rank, size)
        groups = [None, dist.new_group(backend="gloo")]
        rows = []
        for nbytes in CALLS:
            tensor = torch.zeros(nbytes // 4)
            # The two take turns, so that both meet the same noise. The first turn warms up.
            turns = [[time_batch(tensor, group) for group in groups] for _ in range(1 + batches)]
            (ours, our_bytes), (gloo, gloo_bytes) = (
                [statistics.median(turn[i][j] for turn in turns[1:]) for j in range(2)]
                for i in range(2)
            )
            rows.append(
                f"| {ranks_a_host} | {nbytes >> 10:,} KiB | {ours * 1e6:,.0f} | {gloo * 1e6:,.0f} "
                f"| {gloo / ours:.2f} | {our_bytes:.2f} | {gloo_bytes:.2f} |"
            )
        dist.destroy_process_group()
        return rows

    with Hosts(2) as hosts, tempfile.TemporaryDirectory() as folder:
        if not hosts.separate:
            sys.exit("Network namespaces are not allowed here. Run this as root.")
        rows: list[str] = run_processes(size, body)[0]
    return rows


def main() -> None:
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4], help="on each host")
    parser.add_argument("--batches", type=int, default=9, help="of which the median is shown")
    parser.add_argument("--no-pin", action="store_true", help="let both hosts use all cores")
    parser.add_argument("--gbit", type=float, help="limit each host to this many Gbit/s")
    arguments = parser.parse_args()
    print("| Ranks a host | Size | Shoal, µs | Gloo, µs | Speed-up | Shoal sent | Gloo sent |")
    print("|---:" * 7 + "|")
    for ranks_a_host in arguments.ranks:
        rows = measure(ranks_a_host, arguments.batches, not arguments.no_pin, arguments.gbit)
        print("\n".join(rows), flush=True)


if __name__ == "__main__":
    main()
