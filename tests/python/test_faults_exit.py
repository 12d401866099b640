"""Processes exit without destroying their groups, and fork while they have them."""

import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from faults import COLLECTIVES, SCHEMES, Call, error_of, message_waits
from ranks import join, run_processes, run_ranks


@pytest.fixture(scope="module")
def server():
    command = [sys.executable, Path(__file__).with_name("exits.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as p:
        yield p
        print(file=p.stdin, flush=True)


@pytest.fixture
def run_job(server, tmp_path):
    """Runs a function of exits.py on two ranks, and returns each one's exit status and output."""

    def run(scenario, scheme="file"):
        print(json.dumps([scenario, scheme, str(tmp_path)]), file=server.stdin, flush=True)
        return json.loads(server.stdout.readline())

    return run


CLEAN = [[0, ""], [0, ""]]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("scenario", ["idle", "child_exits"])
def test_exit_is_clean_with_every_store(run_job, scenario, scheme):
    assert run_job(scenario, scheme) == CLEAN


@pytest.mark.parametrize(
    "scenario",
    [
        "work_that_peers_finish",
        "work_that_never_ends",
        "receives",
        "futures",
        "ddp",
        "daemon_in_a_receive",
        "daemon_in_a_collective",
        "daemon_in_a_loop",
        "callback_in_a_collective",
        "collective_in_an_exit_handler",
        "folder_removed",
    ],
)
def test_exit_is_clean(run_job, scenario):
    assert run_job(scenario) == CLEAN


@pytest.mark.parametrize("scenario", ["futures_in_an_earlier_exit_handler", "slow_callback"])
def test_exit_lets_callbacks_finish(run_job, scenario):
    assert run_job(scenario) == [[0, "finished\n"]] * 2


def test_uncaught_ctrl_c_ends_the_process_as_usual(run_job):
    (status, output), peer = run_job("ctrl_c")
    assert status == -signal.SIGINT and output.rstrip().endswith("KeyboardInterrupt")
    assert peer == [0, ""]


def test_child_gets_an_error_from_an_inherited_group_and_its_parent_goes_on():
    def child(work):
        for blocking in (True, False):
            for name in COLLECTIVES:
                assert "forked" in error_of(Call(name).run, blocking)
            for wait in message_waits(1 - dist.get_rank(), blocking).values():
                assert "forked" in error_of(wait, None)
        assert "forked" in error_of(dist.monitored_barrier)
        assert "forked" in error_of(work.wait)
        dist.group.WORLD.abort()
        dist.destroy_process_group()

    def body(rank):
        work = dist.irecv(message := torch.zeros(1), rank)
        run_processes(1, lambda _: child(work))
        dist.send(torch.ones(1), 1 - rank, tag=1)
        dist.group.WORLD.send([torch.ones(1)], rank, 0).wait()
        assert work.wait() and message == 1
        Call("all_reduce").check()

    run_ranks(2, body)


def test_children_start_groups_of_their_own_while_the_parents_are_busy(tmp_path):
    def child(rank, path):
        dist.destroy_process_group()
        join(path, rank, 2)
        Call("all_reduce", count=50_000, shared=True).start().get_future().wait()
        Call("all_to_all", count=50_000, shared=True).check()

    def body(rank):
        forks_left = torch.tensor([5])

        def keep_busy():
            call = Call("all_reduce", count=50_000, shared=True)
            while True:
                call.check(blocking=False)
                dist.all_reduce(left := forks_left.clone(), async_op=True).get_future().wait()
                if left == 0:
                    return left

        results = []
        thread = threading.Thread(target=lambda: results.append(keep_busy()))
        thread.start()
        for path in [tmp_path / str(index) for index in range(forks_left)]:
            run_processes(1, lambda _, path=path: child(rank, path))
            forks_left.sub_(1)
        thread.join()
        assert results == [0]

    run_ranks(2, body)
