"""Calls that go to NCCL: the rank that dies or disagrees is named, and nobody goes on."""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import gpus
import pytest
import torch
import torch.distributed as dist
from faults import Flags, wait_until, when_blocked
from hosts import Hosts
from ranks import HANG_SECONDS, join, run_processes
from test_cuda import needs_kernel

import shoal

ENDED = "ending this process"
on_any_machines = pytest.mark.parametrize("machines", [(0, 0, 0), (0, 0, 1)], ids=["one", "two"])


def run_to_the_end(body, machines=(0, 0, 0), **environment):
    """Gives each rank's exit status and what it wrote. Rank 2 is the one for faults."""
    size = len(machines)
    if size > gpus.COUNT:
        pytest.skip(f"needs {size} GPUs")
    with tempfile.TemporaryDirectory() as folder, Hosts(2, separate=False) as hosts:

        def job(rank):
            os.environ.update({"SHOAL_CUDA_IPC": "0"} | environment)
            hosts.enter(machines[rank])
            torch.cuda.set_device(rank)
            join(Path(folder, "store"), rank, size)
            x = torch.ones(4, device="cuda")
            dist.all_reduce(x)
            assert x.tolist() == [size] * 4
            dist.all_reduce(torch.ones(1))  # On the host: all ranks have finished that.
            body(rank, x)
            if dist.is_initialized():
                dist.destroy_process_group()

        def supervise(rank):
            with open(Path(folder, str(rank)), "w+", buffering=1) as output:
                if (child := os.fork()) == 0:
                    os.dup2(output.fileno(), 2)
                    sys.stdout = sys.stderr = output
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(HANG_SECONDS // 3)
                    try:
                        job(rank)
                    except BaseException:
                        sys.__excepthook__(*sys.exc_info())
                        os._exit(2)
                    os._exit(0)
                status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
                return status, Path(output.name).read_text()

        return run_processes(size, supervise)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def use(x):
    print("went on with", x.tolist())


def assert_named(outcomes, phrase):
    """The watcher ends a rank with status 1. One that comes late gets an exception instead."""
    for status, output in outcomes:
        assert status in ((1, 2) if ENDED in output else (2,)), (status, output)
        assert phrase in output and "went on" not in output, output
    assert any(status == 1 for status, _ in outcomes)


@on_any_machines
@pytest.mark.parametrize("within", [False, True], ids=["before", "within"])
def test_death_is_named(machines, within):
    def body(rank, x):
        if rank == 2 and within:
            with gpus.holding(x.device):
                dist.all_reduce(x, async_op=True)
                die()
        if rank == 2:
            die()
        dist.all_reduce(x, async_op=within and rank == 0)
        torch.cuda.synchronize()
        use(x)

    assert_named(run_to_the_end(body, machines)[:2], "rank 2 has died")


def test_first_message_from_a_dead_rank_is_given_up():
    def body(rank, x):
        if rank == 2:
            die()
        if rank == 0:
            dist.recv(x, 2)
            use(x)

    assert_named(run_to_the_end(body)[:1], "rank 2 has died")


@on_any_machines
def test_rank_that_leaves_early_is_named(machines):
    def body(rank, x):
        if rank == 2:
            return dist.destroy_process_group()
        dist.all_reduce(x)
        dist.destroy_process_group()
        use(x)

    assert_named(run_to_the_end(body, machines)[:2], "rank 2 has exited")


def wrong_count(x, odd):
    dist.all_reduce(x[: 4 - odd])


def wrong_operation(x, odd):
    dist.broadcast(x, 1) if odd else dist.all_reduce(x)


def extra_barrier(x, odd):
    dist.barrier() if odd else dist.all_reduce(x)


def wrong_split(x, odd):
    dist.all_to_all_single(x.new_empty(3 + odd), x[:3], [1, 1 + odd, 1], [1, 1, 1])


def wrong_message(x, odd):
    if dist.get_rank() > 0:
        operation = dist.P2POp(dist.irecv, x[:3], 1) if odd else dist.P2POp(dist.isend, x, 2)
        dist.batch_isend_irecv([operation])[0].wait()


@pytest.mark.parametrize(
    ("call", "machines", "phrase"),
    [
        (wrong_count, (0, 0, 0), "rank 2: all_reduce(3 x float32, SUM)"),
        (wrong_operation, (0, 0, 1), "rank 2: broadcast(4 x float32, root 1)"),
        (extra_barrier, (0, 0, 0), "rank 2: barrier"),
        (wrong_split, (0, 0, 0), "not those that their peers expect"),
        (wrong_message, (0, 0, 1), "rank 1: send(4 x float32)\n  rank 2: recv(3 x float32)"),
    ],
)
def test_disagreement_is_named(call, machines, phrase):
    def body(rank, x):
        call(x, int(rank == 2))
        time.sleep(HANG_SECONDS)  # Whether NCCL ends such calls is undefined.

    assert_named(run_to_the_end(body, machines), phrase)


@needs_kernel
def test_ranks_on_the_kernel_and_on_nccl_are_named():
    def body(rank, x):
        dist.all_reduce(x, dist.ReduceOp.MAX if rank == 2 else dist.ReduceOp.SUM)
        time.sleep(HANG_SECONDS)

    assert_named(run_to_the_end(body, SHOAL_CUDA_IPC="1"), "rank 2: all_reduce(4 x float32, MAX)")


def test_other_groups_get_the_cause_and_no_garbage():
    def body(rank, x):
        with_dead, healthy = dist.new_group([0, 2]), dist.new_group([0, 1])
        for group, members in ((with_dead, (0, 2)), (healthy, (0, 1))):
            if rank in members:
                dist.all_reduce(x, group=group)
        x.tolist()
        dist.all_reduce(torch.ones(1))
        if rank == 2:
            die()
        if rank == 0:
            dist.all_reduce(x, group=with_dead)
        dist.all_reduce(x, group=healthy)
        use(x)

    assert_named(run_to_the_end(body)[:2], "rank 2 (number 1 in its group) has died")


def test_signal_handler_in_a_barrier_is_not_cut_short():
    flags = Flags()

    def save(*_):
        time.sleep(0.5)  # For the watcher to see the barrier.
        flags.set(0)
        time.sleep(1.5)  # For it to go wrong.
        print("saved")

    def body(rank, x):
        if rank > 0:
            flags.wait(0)
            die()
        signal.signal(signal.SIGTERM, save)
        when_blocked(lambda: os.kill(os.getpid(), signal.SIGTERM))
        with pytest.raises(dist.DistBackendError, match="died while"):
            dist.barrier()

    status, output = run_to_the_end(body)[0]
    assert status == 0 and "saved" in output, output


def test_program_may_ask_for_an_abort_and_an_exception():
    def body(rank, x):
        if rank == 2:
            die()
        with pytest.raises(dist.DistBackendError, match="rank 2 has died") as raised:
            dist.all_reduce(x)
            torch.cuda.synchronize()  # Which only the abort ends.
            dist.all_reduce(x)
        assert (raised.value.kind, list(raised.value.ranks)) == ("died", [2])
        dist.destroy_process_group()

    for status, output in run_to_the_end(body, TORCH_NCCL_ASYNC_ERROR_HANDLING="0")[:2]:
        assert status == 0 and ENDED not in output, output


@pytest.mark.parametrize(
    ("earlier", "call"),
    [(0, "its first call on a CUDA tensor"), (1, "CUDA collective 2, all_reduce(4 x float32")],
)
def test_late_rank_is_named_in_a_warning(earlier, call, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_WARN_AFTER", "0.2")
    (log := tmp_path / "log").touch()

    def body(rank, device):
        x = torch.ones(4, device=device)
        for _ in range(earlier):
            dist.all_reduce(x)
        torch.cuda.synchronize()
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
        if rank == 1:
            wait_until(lambda: f"rank 0 has waited 200ms for rank 1 in {call}" in log.read_text())
        dist.all_reduce(x)
        assert x.tolist() == [2 << earlier] * 4

    gpus.run_on_gpus((0, 1), body)


def captured(x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(x)
    return graph


def test_graphs_cause_no_false_alarm_and_hide_no_death():
    def body(rank, x):
        graph = captured(x)
        dist.all_reduce(x) if rank == 0 else graph.replay()
        dist.broadcast(x, 0)
        assert x.tolist() == [9] * 4
        time.sleep(0.3)  # For the watcher to go wrong.
        dist.all_reduce(torch.ones(1))
        if rank == 2:
            die()
        graph.replay()
        use(x)

    assert_named(run_to_the_end(body)[:2], "rank 2 has died")


@pytest.mark.parametrize("end", [die, shoal._C.finish_at_exit], ids=["dies", "exits"])
def test_rank_that_is_not_needed_may_go(end):
    def body(rank, x):
        if rank == 2:
            end()
            os._exit(0)
        if end is not die:
            gpus.keep_busy(x.device, 0.7)  # Like a long computation.
        time.sleep(0.7)  # For the watcher to go wrong.
        use(x)

    for status, output in run_to_the_end(body)[:2]:
        assert (status, output) == (0, "went on with [3.0, 3.0, 3.0, 3.0]\n")


def test_long_receive_is_not_laid_to_a_rank_that_has_exited():
    def body(rank, x):
        if rank == 2:
            shoal._C.finish_at_exit()
            os._exit(0)
        for pause in (0, 3):  # The first connects the pair.
            time.sleep(pause * (rank == 0))
            dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
        use(x)

    for status, output in run_to_the_end(body)[:2]:
        assert (status, output) == (0, "went on with [3.0, 3.0, 3.0, 3.0]\n")
