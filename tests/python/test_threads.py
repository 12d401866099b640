"""A large blocking call spreads over torch's intra-op threads."""

import contextlib
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks

import shoal

COUNT = 700_001


def threads():
    """The name of each of this process's threads, by id."""
    names = {}
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            names[task.name] = (task / "comm").read_text().strip()
    return names


def started_since(before):
    return [name for task, name in threads().items() if task not in before]


def run_on_one_thread(size, body):
    """A fork can lose OpenMP's limit, and a body's set-up would then start threads."""

    def limited(rank):
        torch.set_num_threads(1)
        body(rank)

    run_ranks(size, limited)


@pytest.mark.parametrize("empty", [torch.empty, shoal.empty])
def test_forced_threads_are_used_and_change_no_bit(monkeypatch, empty):
    monkeypatch.setenv("SHOAL_THREADS", "3")

    def body(rank):
        values = torch.randn(3, COUNT, generator=torch.Generator().manual_seed(0)).bfloat16()
        total = (values[0].float() + values[1].float() + values[2].float()).bfloat16()
        summed, at_root = (empty(COUNT, dtype=torch.bfloat16).copy_(values[rank]) for _ in range(2))
        gathered = empty(3, COUNT, dtype=torch.bfloat16)
        torch.set_num_threads(3)
        before = threads()
        dist.all_gather(list(gathered), summed)
        dist.all_reduce(summed)
        dist.reduce(at_root, 1)
        assert sum(not name.startswith("shoal-") for name in started_since(before)) >= 2
        assert torch.equal(gathered, values)
        assert torch.equal(summed, total)
        assert torch.equal(at_root, total if rank == 1 else values[rank])

    run_on_one_thread(3, body)


def test_call_that_runs_in_the_background_starts_no_threads(monkeypatch):
    monkeypatch.setenv("SHOAL_THREADS", "8")

    def body(_rank):
        tensor = torch.ones(COUNT)
        torch.set_num_threads(8)
        before = threads()
        work = dist.all_reduce(tensor, async_op=True)
        while not work.is_completed():
            time.sleep(0.001)
        assert len(started_since(before)) < 7  # Shoal starts one or two, and OpenMP would add 7.
        assert tensor.eq(2).all()

    run_on_one_thread(2, body)


def test_forked_rank_keeps_to_one_thread_unless_asked(monkeypatch):
    monkeypatch.delenv("SHOAL_THREADS", raising=False)

    def body(_rank):
        part, whole = torch.ones(COUNT), torch.zeros(COUNT)
        torch.set_num_threads(2)
        before = threads()
        dist.all_gather([whole], part)
        assert started_since(before) == []
        assert torch.equal(whole, part)

    run_on_one_thread(1, body)
