"""Runs jobs whose ranks end as scripts do, with the interpreter's whole shutdown.

Reads a job from each line of its input, and answers with each rank's exit status and output. The
ranks are forked, so that torch is imported once.
"""

import atexit
import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

# Registered before Shoal is imported, and so called after any handler of Shoal's.
last_exit_handlers = []
atexit.register(lambda: [handler() for handler in last_exit_handlers])

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from faults import COLLECTIVES, Call, Flags, error_of, joiner, press_ctrl_c, when_blocked  # noqa: E402
from ranks import HANG_SECONDS  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402

kept = []  # Until the interpreter clears this module.


def outlast_rank_0():
    """Returns once rank 0 has left, or has failed the group in leaving."""
    assert "rank 0" in error_of(dist.recv, torch.zeros(1), 0, tag=99)


def in_daemon_thread(function):
    blocked = threading.Event()

    def run():
        when_blocked(blocked.set)
        function()

    threading.Thread(target=run, daemon=True).start()
    blocked.wait()


def idle(rank):
    Call("all_reduce").check()


def work_that_peers_finish(rank):
    calls = [Call(name, count=100_000) for name in COLLECTIVES]
    for call in calls:
        if rank == 0:
            call.start()
        else:
            call.check()


def work_that_never_ends(rank):
    if rank == 1:
        return outlast_rank_0()
    kept.extend(Call(name).start() for name in COLLECTIVES)
    kept.append(kept[0].get_future().then(lambda _: print("called back")))
    Call("all_reduce").start().get_future().then(lambda _: print("called back"))
    dist.isend(torch.zeros(1 << 20), 1)


def receives(rank):
    if rank == 1:
        return outlast_rank_0()
    kept.append(dist.irecv(torch.zeros(4), 1))
    dist.irecv(torch.zeros(8)[::2]).get_future()


def futures(rank):
    for _ in range(200):
        Call("all_reduce").start().get_future().then(lambda done: done.value()[0].sum())


def ddp(rank):
    kept.append(DistributedDataParallel(torch.nn.Linear(4, 4)))
    kept[0](torch.ones(4)).sum().backward()


def daemon_in_a_receive(rank):
    if rank == 1:
        return outlast_rank_0()
    in_daemon_thread(lambda: dist.recv(torch.zeros(1), 1))


def daemon_in_a_collective(rank):
    if rank == 1:
        return outlast_rank_0()
    in_daemon_thread(dist.barrier)


def daemon_in_a_loop(rank):
    tensor, running = torch.zeros(4), threading.Event()

    def loop():
        with contextlib.suppress(dist.DistBackendError):
            while True:
                dist.all_reduce(tensor)
                running.set()

    threading.Thread(target=loop, daemon=True).start()
    running.wait()


def callback_in_a_collective(rank):
    if rank == 1:
        flags.wait(0)
        dist.barrier()
        return outlast_rank_0()
    blocked = threading.Event()
    future = dist.barrier(async_op=True).get_future()
    future.then(lambda _: (blocked.set(), dist.barrier()))
    flags.set(0)
    blocked.wait()


def collective_in_an_exit_handler(rank):
    atexit.register(Call("all_reduce").check, blocking=False)


def futures_in_an_earlier_exit_handler(rank):
    def handler():
        time.sleep(0.1 * rank)
        assert dist.barrier(async_op=True).get_future().then(lambda _: 1).wait() == 1
        time.sleep(0.1 * rank)
        kept[0](torch.ones(4)).sum().backward()
        print("finished")

    ddp(rank)
    last_exit_handlers.append(handler)


def slow_callback(rank):
    def callback(_):
        started.set()
        time.sleep(2.5)  # Longer than an exit waits for peers.
        Call("all_reduce").check()
        print("finished")

    started = threading.Event()
    for turn in range(2):  # Each rank attaches its callback to a call that its peer has not made.
        if turn != rank:
            flags.wait(turn)
        future = dist.barrier(async_op=True).get_future()
        if turn == rank:
            future.then(callback)
            flags.set(turn)
    started.wait()


def folder_removed(rank):
    dist.barrier()
    if rank == 0:
        shutil.rmtree(folder)
    dist.barrier()


def child_exits(rank):
    call = Call("all_reduce")
    work = call.start() if rank == 0 else None
    kept.append(dist.irecv(torch.zeros(1), rank))
    if rank == 0:
        for destroy in (False, True):
            if (child := os.fork()) == 0:
                if destroy:
                    dist.destroy_process_group()
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
        flags.set(0)
    flags.wait(0)
    (work or call.start()).wait()
    assert call.right()


def ctrl_c(rank):
    if rank == 1:
        return outlast_rank_0()
    when_blocked(press_ctrl_c)
    dist.barrier()


def become_rank(rank, log):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(HANG_SECONDS)
    warnings.simplefilter("ignore")
    join(rank, 2)


if __name__ == "__main__":
    for line in iter(input, ""):
        scenario, scheme, scratch = json.loads(line)
        folder = tempfile.mkdtemp(dir=scratch)
        join, flags, children = joiner(scheme, folder), Flags(), {}
        for rank in range(2):
            log = Path(scratch, f"{rank}.log")
            if (child := os.fork()) == 0:
                become_rank(rank, log)
                globals()[scenario](rank)
                sys.exit()
            children[child] = log
        codes = {child: os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children}
        print(json.dumps([[codes[c], log.read_text()] for c, log in children.items()]), flush=True)
