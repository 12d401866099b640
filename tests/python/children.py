"""Starts and ends the processes of the tests of shoal.multiprocessing."""

import signal
import time

import pytest

import shoal
import shoal.multiprocessing as mp

PATIENCE = 120
fork = mp.get_context("fork")


@pytest.fixture(params=["fork", "forkserver", "spawn"], name="context")
def each_context(request):
    mp.set_forkserver_preload(["torch"])
    return mp.get_context(request.param)


@pytest.fixture(autouse=True)
def no_child_is_left():
    yield
    for child in mp.active_children():
        child.kill()
        child.join()


def start(context, target, *args):
    process = context.Process(target=target, args=args)
    process.start()
    return process


def join(process, exit_code=0):
    process.join(PATIENCE)
    assert process.exitcode == exit_code


def kill(process):
    process.kill()
    join(process, -signal.SIGKILL)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def lent_bytes():
    return shoal.stats()["allocator"]["lent_bytes"]
