"""Runs a test's body in real processes, quickly.

Ranks are forked, so they skip the seconds that importing torch takes, and a body may be a closure.
`shoal.testing.spawn` starts fresh interpreters, for tests that need those.
"""

import faulthandler
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import shoal

HANG_SECONDS = 180

# OpenMP's threads do not survive a fork, so the parent must never start them.
torch.set_num_threads(1)


def join(path, rank, size, timeout=HANG_SECONDS):
    dist.init_process_group(
        "shoal",
        store=shoal.FileStore(path, size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout),
    )


def run_processes(size, body, killed=()):
    """Returns `body(rank)` of each process. The ranks in `killed` must die by SIGKILL instead."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(rank)) for rank in range(size)]
        children = [_fork(body, rank, files[rank]) for rank in range(size)]
        statuses = _reap(children)
        outcomes = [pickle.loads(f.read_bytes()) if f.exists() else (None, "") for f in files]
    problems = [
        f"rank {rank} ended with status {status}\n{outcomes[rank][1]}"
        for rank, status in enumerate(statuses)
        if status != (-signal.SIGKILL if rank in killed else 0)
    ]
    assert not problems, "\n".join(problems)
    return [result for result, _ in outcomes]


def run_ranks(size, body, killed=()):
    """The same, with each process in the default group, which is destroyed afterwards."""
    with tempfile.TemporaryDirectory() as folder:

        def run(rank):
            join(os.path.join(folder, "store"), rank, size)
            result = body(rank)
            if dist.is_initialized():
                dist.destroy_process_group()
            return result

        return run_processes(size, run, killed)


def _fork(body, rank, file):
    sys.stdout.flush()
    sys.stderr.flush()
    if child := os.fork():
        return child
    status = 1
    try:
        faulthandler.register(signal.SIGUSR2, file=sys.__stderr__)
        file.write_bytes(pickle.dumps((body(rank), "")))
        status = 0
    except BaseException:
        file.write_bytes(pickle.dumps((None, traceback.format_exc())))
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _reap(children):
    """Exit codes. What is still running at the deadline, or soon after a failure, is ended."""
    statuses = {}
    deadline = time.monotonic() + HANG_SECONDS
    try:
        while len(statuses) < len(children) and time.monotonic() < deadline:
            time.sleep(0.002)
            for child in set(children) - set(statuses):
                reaped, status = os.waitpid(child, os.WNOHANG)
                if reaped:
                    statuses[child] = os.waitstatus_to_exitcode(status)
                    if statuses[child] not in (0, -signal.SIGKILL):
                        deadline = min(deadline, time.monotonic() + 5)
    finally:
        for child in set(children) - set(statuses):
            os.kill(child, signal.SIGUSR2)  # Prints where it is.
            time.sleep(0.1)
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return [statuses.get(child, "hung") for child in children]
