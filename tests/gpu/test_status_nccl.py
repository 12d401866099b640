"""`shoal status` on calls that go to NCCL."""

import os

import torch
import torch.distributed as dist
from faults import wait_until
from gpus import run_on_gpus
from ranks import run_processes

from _shoal_command.jobs import find_jobs
from _shoal_command.report import report


def test_status_names_the_rank_that_has_not_given_nccl_a_call():
    def findings(pid):
        (job,) = find_jobs(pid, 2)
        return report(job, 0)["groups"][0]["findings"]

    def body(rank, device):
        x = torch.ones(4, device=device)
        dist.all_reduce(x)
        dist.broadcast(x, 0)
        torch.cuda.synchronize()
        if rank == 1:
            # Another process must read, as closing the record would drop this one's lock on it.
            pid = os.getpid()
            expected = (
                "Rank 0 is waiting on NCCL for rank 1, which last gave NCCL call 2 "
                "(broadcast(4 x float32, root 0))."
            )
            run_processes(1, lambda _: wait_until(lambda: findings(pid) == [expected]))
        dist.all_reduce(x)
        assert x.tolist() == [4] * 4

    run_on_gpus([0, 1], body)
