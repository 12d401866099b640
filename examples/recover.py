"""Two workers are killed during DDP training. The survivors shrink the group and go on.

The parent only starts the workers. They find out by themselves who is gone.
"""

import hashlib
import multiprocessing
import os
import signal
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import shoal

WORKERS = 4
STEPS = 60
FATAL_STEPS = {2: 15, 0: 30}  # Worker 2 is killed at step 15, and worker 0 at step 30.


def take_step(model: DistributedDataParallel, step: int) -> None:
    data = torch.Generator().manual_seed(step * WORKERS + dist.get_rank())
    inputs = torch.randn(32, 4, generator=data)
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
    model.zero_grad()
    loss.backward()  # If this raises, the gradients are undefined, but the weights are whole.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad


def work(worker: int, path: str) -> None:
    dist.init_process_group("shoal", init_method=f"file://{path}", rank=worker, world_size=WORKERS)
    module, step = torch.nn.Linear(4, 1), 0
    while step < STEPS:
        try:
            # One survivor may have finished the step that failed on another. So all take rank 0's
            # step, and a new DDP gives them its weights.
            dist.broadcast(newest := torch.tensor(step), src=0)
            model, step = DistributedDataParallel(module), int(newest)
            while step < STEPS:
                if FATAL_STEPS.get(worker) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
                take_step(model, step)
                step += 1
        except shoal.GroupError as error:
            print(f"worker {worker} at step {step}: {error}\n", end="", flush=True)
            model = None  # The old DDP must go, as it has hooks on the parameters.
            dist.shrink_group(error.ranks)

    weights = torch.cat([parameter.detach().flatten() for parameter in module.parameters()])
    digest = hashlib.sha256(repr(weights.tolist()).encode()).hexdigest()[:12]
    print(
        f"worker {worker} finished step {step} in a group of {dist.get_world_size()}, "
        f"off by {(module.weight - 1).abs().max():.0e}, with weights {digest}\n",
        end="",
    )
    dist.all_gather_object(digests := [None] * dist.get_world_size(), digest)
    assert len(set(digests)) == 1, "the survivors' weights differ"
    dist.destroy_process_group()


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "store")
        workers = [context.Process(target=work, args=(worker, path)) for worker in range(WORKERS)]
        for process in workers:
            process.start()
        for process in workers:
            process.join()
    sys.exit(any(process.exitcode not in (0, -signal.SIGKILL) for process in workers))
