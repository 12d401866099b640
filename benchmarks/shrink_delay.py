"""Measures how long `dist.shrink_group` takes after rank 0, which hosts the store, is killed."""

import argparse
import multiprocessing
import os
import signal
import socket
import statistics
import time
from multiprocessing.queues import SimpleQueue

import torch
import torch.distributed as dist

import shoal


def run_rank(port: int, rank: int, size: int, times: "SimpleQueue[tuple[float, float]]") -> None:
    address = f"tcp://127.0.0.1:{port}"
    dist.init_process_group("shoal", init_method=address, rank=rank, world_size=size)
    if rank == 0:
        time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        dist.barrier()
    except shoal.GroupError as error:
        began = time.monotonic()
        dist.shrink_group(error.ranks)
        ended = time.monotonic()
        dist.barrier()  # Exiting would take the cores from ranks that have yet to return.
        times.put((began, ended))


def shrink_once(size: int) -> float:
    """Returns the seconds from the first survivor's call until the last one's return."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    context = multiprocessing.get_context("fork")
    times = context.SimpleQueue()
    ranks = [context.Process(target=run_rank, args=(port, r, size, times)) for r in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert all(process.exitcode == 0 for process in ranks[1:]), "a survivor has failed"
    began, ended = zip(*(times.get() for _ in ranks[1:]), strict=True)
    return max(ended) - min(began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--kills", type=int, default=10, help="for each row")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Ranks before | Median | Longest |")
    print("|---|---|---|")
    for size in arguments.ranks:
        delays = [1000 * shrink_once(size) for _ in range(arguments.kills)]
        print(f"| {size} | {statistics.median(delays):.0f} ms | {max(delays):.0f} ms |", flush=True)


if __name__ == "__main__":
    main()
