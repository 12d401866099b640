"""A worker is killed in the middle of training. The survivors form a new group and go on.

Shoal tells every survivor within milliseconds. Who is in the next group is the job's decision:
here the launcher makes it, as it knows which of its processes have ended.
"""

import multiprocessing
import os
import signal
import tempfile
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

import shoal

WORKERS = 3
STEPS = 40
VICTIM, FATAL_STEP = 1, 15


def take_step(weights: torch.Tensor, step: int) -> torch.Tensor:
    """Returns new weights. A call that fails may have written part of its output, never these."""
    data = torch.Generator().manual_seed(step * WORKERS + dist.get_rank())
    inputs = torch.randn(32, 4, generator=data)
    gradient = inputs.T @ (inputs @ weights - inputs.sum(dim=1)) / len(inputs)
    dist.all_reduce(gradient, dist.ReduceOp.AVG)
    return weights - 0.3 * gradient


def work(worker: int, launcher: Connection) -> None:
    step, weights = 0, torch.zeros(4)
    while True:
        launcher.send("ready")
        path, rank, size = launcher.recv()
        store = shoal.FileStore(path, size)
        try:
            dist.init_process_group("shoal", store=store, rank=rank, world_size=size)
            # One survivor may have finished the call that failed on another, so all take rank 0's.
            dist.broadcast_object_list(state := [step, weights], src=0)
            step, weights = state
            while step < STEPS:
                if (worker, step) == (VICTIM, FATAL_STEP):
                    os.kill(os.getpid(), signal.SIGKILL)
                weights = take_step(weights, step)
                step += 1
            error = (weights - 1).abs().max()
            print(f"worker {worker} finished step {step} in a group of {size}, off by {error:.0e}")
            return
        except dist.DistBackendError as error:
            print(f"worker {worker} at step {step}: {error}", flush=True)
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()  # Needs no peer.


def is_ready(worker: Connection) -> bool:
    """Waits until the worker asks for a group, or its process has ended."""
    try:
        return bool(worker.recv())
    except EOFError:
        return False


def main() -> None:
    context = multiprocessing.get_context("fork")
    workers = []
    for worker in range(WORKERS):
        ours, theirs = context.Pipe()
        with theirs:
            context.Process(target=work, args=(worker, theirs)).start()
        workers.append(ours)
    with tempfile.TemporaryDirectory() as folder:
        while workers := [worker for worker in workers if is_ready(worker)]:
            path = os.path.join(folder, f"store-of-{len(workers)}")
            for rank, connection in enumerate(workers):
                connection.send((path, rank, len(workers)))


if __name__ == "__main__":
    main()
