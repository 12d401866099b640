"""Runs a function on several ranks, for test suites."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from shoal import FileStore, GroupError

__all__ = ["RankError", "spawn"]

_Result = TypeVar("_Result")

# How long ranks that have returned get to exit by themselves.
_EXIT_SECONDS = 10.0

# As good as for ever, and torch can still count it in nanoseconds.
_LONGEST_TIMEOUT = timedelta(days=36500).total_seconds()


class RankError(RuntimeError):
    """A rank raised or died. The message has its traceback, and ``rank`` says which it was."""

    def __init__(self, rank: int, details: str) -> None:
        super().__init__(rank, details)
        self.rank = rank

    def __str__(self) -> str:
        return f"rank {self.rank} {self.args[1]}"


class _Failure(NamedTuple):
    when: float
    rank: int
    details: str
    dead_ranks: tuple[int, ...] = ()  # Those whose death it reports.


def spawn(
    fn: Callable[..., _Result], world_size: int, *args: Any, timeout: float | timedelta = 300.0
) -> list[_Result]:
    """Calls ``fn(rank, *args)`` in ``world_size`` new processes, and returns the results by rank.

    Each process has joined the default group on Shoal, through a temporary file and no port.
    ``fn``, ``args`` and the results must be picklable. Shared tensors in ``args`` stay shared,
    and results are copied. No process is left when this returns or raises.

    Raises:
        RankError: for the first rank that raised or died.
        TimeoutError: if ranks are still running after ``timeout``, which is in seconds or
            a ``timedelta``, and may be infinite.
    """
    if world_size < 1:
        raise ValueError(f"world_size must be at least 1, not {world_size}")
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    timeout = min(timeout, _LONGEST_TIMEOUT)
    context = multiprocessing.get_context("spawn")
    processes: list[BaseProcess] = []
    pipes: list[Connection] = []
    with tempfile.TemporaryDirectory(prefix="shoal-") as folder:
        path = os.path.join(folder, "store")
        deadline = time.monotonic() + timeout
        try:
            for rank in range(world_size):
                ours, theirs = context.Pipe()
                pipes.append(ours)
                with theirs:
                    process = context.Process(
                        target=_run_rank, args=(theirs, path, rank, world_size, timeout, fn, args)
                    )
                    process.start()
                processes.append(process)
            results = _collect(processes, pipes, deadline)
            exit_deadline = time.monotonic() + _EXIT_SECONDS
            for started in processes:
                started.join(max(exit_deadline - time.monotonic(), 0))
            return results
        finally:
            _kill(processes)
            for pipe in pipes:
                pipe.close()


def _collect(
    processes: Sequence[BaseProcess], pipes: Sequence[Connection], deadline: float
) -> list[Any]:
    results: dict[int, Any] = {}
    failures: list[_Failure] = []
    running = set(range(len(processes)))
    while running and not failures:
        if time.monotonic() >= deadline:
            late = ", ".join(f"rank {rank}" for rank in sorted(running))
            raise TimeoutError(f"still running at the timeout: {late}")
        # A rank's own children can hold its pipe open after it has died, hence the polling.
        wait([pipes[rank] for rank in running], timeout=0.05)
        # Twice over: a failure that another one caused is reported after that one.
        for rank in [*running, *running]:
            alive = processes[rank].is_alive()
            if rank not in running or (alive and not pipes[rank].poll()):
                continue
            running.remove(rank)
            outcome = _read_outcome(rank, processes[rank], pipes[rank])
            if isinstance(outcome, _Failure):
                failures.append(outcome)
            else:
                results[rank] = outcome
    if failures:
        # Peers hear of a death before the kernel has freed the process and told its parent.
        for rank in running.intersection(min(failures).dead_ranks):
            outcome = _read_outcome(rank, processes[rank], pipes[rank])
            if isinstance(outcome, _Failure):
                failures.append(outcome)
        first = min(failures)
        raise RankError(first.rank, first.details)
    return [results[rank] for rank in range(len(processes))]


def _read_outcome(rank: int, process: BaseProcess, pipe: Connection) -> Any:
    try:
        if pipe.poll():
            return pickle.loads(pipe.recv_bytes())
    except (EOFError, ConnectionError):
        pass
    process.join(_EXIT_SECONDS)
    code = process.exitcode
    if code is not None and code < 0:
        names = {number.value: number.name for number in signal.Signals}
        how = f"was killed by {names.get(-code, f'signal {-code}')}"
    else:
        how = f"exited with status {code} before it returned"
    return _Failure(when=0, rank=rank, details=how)  # A death is the cause of what peers raise.


def _kill(processes: Sequence[BaseProcess]) -> None:
    for process in processes:
        assert process.pid is not None
        try:
            os.killpg(process.pid, signal.SIGKILL)  # With whatever it started.
        except (ProcessLookupError, PermissionError):
            process.kill()
    for process in processes:
        process.join()
        process.close()


def _run_rank(
    pipe: Connection,
    path: str,
    rank: int,
    world_size: int,
    timeout: float,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
) -> None:
    os.setsid()
    threading.Thread(target=_die_with_parent, args=(pipe,), daemon=True).start()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(len(os.sched_getaffinity(0)) // world_size, 1))
    try:
        dist.init_process_group(
            "shoal",
            store=FileStore(path, world_size),
            rank=rank,
            world_size=world_size,
            timeout=timedelta(seconds=timeout),
        )
        # Plain pickle copies tensors, which must outlive this process.
        outcome = pickle.dumps(fn(rank, *args))
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException as error:
        dead = tuple(error.ranks) if isinstance(error, GroupError) and error.kind == "died" else ()
        details = f"raised:\n{traceback.format_exc()}"
        outcome = pickle.dumps(_Failure(time.monotonic(), rank, details, dead))
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send_bytes(outcome)


def _die_with_parent(pipe: Connection) -> None:
    """The parent never writes, so the pipe turns readable only when it has gone."""
    pipe.poll(None)
    os.killpg(0, signal.SIGKILL)
