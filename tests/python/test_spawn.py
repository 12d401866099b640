"""shoal.testing.spawn"""

import math
import multiprocessing
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from shoal.testing import RankError, spawn


def add(rank, offset, shared):
    tensor = torch.tensor([rank + offset])
    dist.all_reduce(tensor)
    shared[rank] = rank + 1
    return rank, tensor


def misbehave(rank, how, pids):
    pids[rank] = os.getpid()
    dist.barrier()
    if rank == 1 and how == "raise":
        raise KeyError("the cause")
    if rank == 1 and how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 1:
        time.sleep(1000)
    dist.barrier()


def assert_gone(pids):
    assert not multiprocessing.active_children()
    assert not [pid for pid in pids.tolist() if pid and os.path.exists(f"/proc/{pid}")]


@pytest.mark.parametrize("timeout", [math.inf, timedelta.max], ids=["inf", "timedelta.max"])
def test_returns_each_ranks_result_and_shares_shared_arguments(timeout):
    shared = torch.zeros(2).share_memory_()
    results = spawn(add, 2, 10, shared, timeout=timeout)
    assert results == [(0, torch.tensor([21])), (1, torch.tensor([21]))]
    assert shared.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("how", "message"), [("raise", "(?s)in misbehave.*KeyError: 'the cause'"), ("die", "SIGKILL")]
)
def test_raises_the_first_failure_and_not_what_it_caused(how, message):
    pids = torch.zeros(2, dtype=torch.int64).share_memory_()
    with pytest.raises(RankError, match=message) as raised:
        spawn(misbehave, 2, how, pids)
    assert raised.value.rank == 1
    assert_gone(pids)


def test_timeout_leaves_no_process():
    pids = torch.zeros(2, dtype=torch.int64).share_memory_()
    with pytest.raises(TimeoutError, match="rank 1"):
        spawn(misbehave, 2, "hang", pids, timeout=4)
    assert_gone(pids)
