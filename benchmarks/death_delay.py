"""Measures how soon ranks raise after a peer is killed, and what waiting for a peer costs them."""

import argparse
import multiprocessing
import os
import random
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

import shoal

# How a rank waits for rank 0.
WAITS: dict[str, Callable[[], object]] = {
    "all_reduce": lambda: dist.all_reduce(torch.zeros(1024)),
    "async all_reduce": lambda: dist.all_reduce(torch.zeros(1024), async_op=True).wait(),
    "recv": lambda: dist.recv(torch.zeros(1024), 0),
}


def run_rank(path: str, rank: int, size: int, wait: str, parent: Connection) -> None:
    dist.init_process_group("shoal", store=shoal.FileStore(path, size), rank=rank, world_size=size)
    parent.send("joined")
    if rank == 0:
        signal.pause()
    began, used = time.monotonic(), time.process_time()
    try:
        WAITS[wait]()
    except dist.DistBackendError as error:
        ended = time.monotonic()
        assert "rank 0 has died" in str(error), error
        parent.send((ended, (time.process_time() - used) / (ended - began)))
        signal.pause()  # Exiting would take the cores from ranks that have yet to raise.


def kill_after(seconds: float, size: int, wait: str) -> tuple[float, float]:
    """Returns the seconds until the last survivor raised, and the most of a core that one used."""
    context = multiprocessing.get_context("fork")
    processes, pipes = [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(size):
                ours, theirs = context.Pipe()
                with theirs:
                    arguments = (os.path.join(folder, "store"), rank, size, wait, theirs)
                    processes.append(context.Process(target=run_rank, args=arguments))
                    processes[-1].start()
                pipes.append(ours)
            for pipe in pipes:
                pipe.recv()
            time.sleep(seconds)
            killed = time.monotonic()
            processes[0].kill()
            ends, shares = zip(*(pipe.recv() for pipe in pipes[1:]), strict=True)
        finally:
            for process in processes:
                process.kill()
                process.join()
    return max(ends) - killed, max(shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--kills", type=int, default=20, help="for each row")
    parser.add_argument("--seconds", type=float, default=3, help="of waiting, for the CPU figure")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Waiting in | Ranks | Median delay | Longest delay | Share of a core while waiting |")
    print("|---|---|---|---|---|")
    for wait in WAITS:
        for size in arguments.ranks:
            pauses = [random.uniform(0.03, 0.05) for _ in range(arguments.kills)]
            delays = [1000 * kill_after(pause, size, wait)[0] for pause in pauses]
            share = kill_after(arguments.seconds, size, wait)[1]
            row = f"{statistics.median(delays):.0f} ms | {max(delays):.0f} ms | {share:.1%}"
            print(f"| {wait} | {size} | {row} |", flush=True)


if __name__ == "__main__":
    main()
