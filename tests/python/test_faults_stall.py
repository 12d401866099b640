"""A rank is late: timeouts, and the ways to stop waiting for it (Ctrl-C, abort, destroy)."""

import os
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from faults import (
    COLLECTIVES,
    SCHEMES,
    WITH_DATA,
    Call,
    Flags,
    each_mode,
    error_of,
    joiner,
    message_waits,
    press_ctrl_c,
    stop,
    wait_until,
    when_blocked,
)
from ranks import join, run_processes, run_ranks
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

SHORT = timedelta(milliseconds=30)


def shorten_timeout(group):
    group._get_backend(torch.device("cpu")).set_timeout(SHORT)


def every_wait(blocking):
    """Each way for rank 0 to wait for rank 1, as a function of the group."""
    calls = {name: lambda group, name=name: Call(name, group).run(blocking) for name in COLLECTIVES}
    return [*calls.values(), *message_waits(1, blocking).values()]


def rank_0_gives_up(waits, give_up):
    """In a new group for each of `waits`, calls `give_up(group, wait)` on rank 0 of 3.

    Rank 2 is asleep in a receive meanwhile, and rank 1 comes late. Returns their errors.
    """
    flags = Flags()

    def body(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        errors = []
        for index, wait in enumerate(waits):
            group = dist.new_group()
            if rank == 0:
                give_up(group, wait)
                flags.set(index)
            elif rank == 1:
                flags.wait(index)
                errors.append(error_of(dist.barrier, group))
            else:
                errors.append(error_of(dist.recv, torch.zeros(1), 1, group))
        return errors

    return sum(run_ranks(3, body), [])


@each_mode
def test_timeout_names_the_call_and_the_late_ranks(blocking):
    flags = Flags()

    def body(rank):
        for index, (name, title) in enumerate(COLLECTIVES.items()):
            group = dist.new_group()
            call = Call(name, group)
            dist.barrier(group)
            if rank == 1:
                shorten_timeout(group)
            else:
                flags.wait(index)
            error = error_of(call.run, blocking)
            flags.set(index)
            assert f"{title} (call 2): timed out (the timeout is 30ms)" in error
            assert "waiting for rank 0, rank 2 to" in error
            assert call.unchanged()

    run_ranks(3, body)


@each_mode
def test_timeout_ends_a_wait_for_a_message(blocking):
    def give_up(group, wait):
        shorten_timeout(group)
        assert "timed out" in error_of(wait, group)

    for error in rank_0_gives_up(message_waits(1, blocking).values(), give_up):
        assert "waiting for rank 1 to" in error or "waiting for any rank to" in error


def test_timeout_of_one_wait_leaves_the_group_whole():
    flags = Flags()

    def body(rank):
        for index, name in enumerate(COLLECTIVES):
            call = Call(name)
            if rank > 0:
                flags.wait(index)
            work = call.start()
            if rank == 0:
                assert "still in progress" in error_of(work.wait, SHORT)
                flags.set(index)
            work.wait()
            assert call.right()

    run_ranks(3, body)


@pytest.mark.parametrize("shared", [False, True], ids=["private", "shared"])
@pytest.mark.parametrize("in_time", [True, False], ids=["in_time", "too_late"])
def test_stopped_rank_resumes(shared, in_time):
    """Rank 0 stops rank 1 somewhere in a run of calls."""

    def body(rank):
        dist.all_gather_object(pids := [None, None], os.getpid())
        for name in WITH_DATA:
            group = dist.new_group()
            calls = [Call(name, group, count=150_001, shared=shared) for _ in range(3)]
            dist.barrier()
            works = [call.start() for call in calls[: 2 + rank]]
            if rank == 0:
                stop(pids[1])
                # Takes more than the one step that the stopped rank can have taken already.
                works.append(calls[2].start())
                last = [dist.barrier(group, async_op=True) for _ in range(2)]
                if in_time:
                    assert "still in progress" in error_of(last[1].wait, SHORT)
                else:
                    error_of(dist.monitored_barrier, group, SHORT)
                    assert "rank 1" in error_of(last[1].wait)
                    # The tensors are this rank's again, and the late one must not take them in.
                    for call in calls:
                        call.scribble()
                os.kill(pids[1], signal.SIGCONT)
            dist.barrier()
            if in_time:
                for _ in range(2 * rank):
                    dist.barrier(group)
                for call, work in zip(calls, works, strict=True):
                    assert work.wait() and call.right()
            elif rank == 0:
                assert all(call.scribbled() for call in calls)
            else:
                assert "timed out" in error_of(dist.barrier, group)
                for call, work in zip(calls, works, strict=True):
                    assert call.right() or "timed out" in error_of(work.wait)
            dist.destroy_process_group(group)

    run_ranks(2, body)


def test_timeout_while_joining_names_the_missing_rank(tmp_path):
    def body(_):
        assert "waiting for rank 1, rank 2 to join" in error_of(join, tmp_path / "store", 0, 3, 0.1)

    run_processes(1, body)


@each_mode
def test_ctrl_c_ends_every_wait(blocking):
    def give_up(group, wait):
        with pytest.raises(KeyboardInterrupt):
            when_blocked(press_ctrl_c)
            wait(group)

    waits = [*every_wait(blocking), dist.monitored_barrier]
    for error in rank_0_gives_up(waits, give_up):
        assert "rank 0: interrupted" in error


def test_ctrl_c_ends_a_call_that_is_queued_a_timed_wait_and_a_destroy():
    def behind_another(wait):
        def run(group):
            work = dist.barrier(group, async_op=True)
            error_of(work.wait, SHORT)  # By now the group's own thread has it.
            when_blocked(press_ctrl_c)
            wait(group, work)

        return run

    def give_up(group, wait):
        with pytest.raises(KeyboardInterrupt):
            wait(group)

    waits = [
        lambda group, _: dist.barrier(group),
        lambda _, work: work.wait(timedelta(hours=1)),
        lambda group, _: dist.destroy_process_group(group),
    ]
    for error in rank_0_gives_up([behind_another(wait) for wait in waits], give_up):
        assert "rank 0" in error


@pytest.mark.parametrize("hook", [None, allreduce_hook], ids=["built_in", "python_hook"])
def test_ctrl_c_ends_the_backward_pass_of_ddp(hook):
    def body(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = DistributedDataParallel(torch.nn.Linear(4, 4))
        if hook:
            model.register_comm_hook(None, hook)
        loss = model(torch.ones(4)).sum()
        if rank == 1:
            assert "rank 0: interrupted" in error_of(dist.recv, torch.zeros(1), 0)
            return
        with pytest.raises(KeyboardInterrupt):
            when_blocked(press_ctrl_c)
            loss.backward()

    run_ranks(2, body)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("store", ["shoal", "file"])
def test_ctrl_c_ends_init_and_a_later_one_works(tmp_path, store, rank):
    flags = Flags()
    join_job = joiner("file", tmp_path) if store == "file" else None

    def body(own):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if own == rank:
            with pytest.raises(KeyboardInterrupt):
                when_blocked(press_ctrl_c)
                join_job(own, 2) if join_job else join(tmp_path / "first", own, 2)
            flags.set(0)
        flags.wait(0)
        dist.distributed_c10d._world.group_count = 0  # Torch counts the attempt that failed.
        join(tmp_path / "second", own, 2)
        Call("all_reduce").check()

    run_processes(2, body)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_ctrl_c_ends_new_group(tmp_path, scheme):
    join_job, flags = joiner(scheme, tmp_path), Flags()

    def body(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        join_job(rank, 2)
        if rank == 1:
            with pytest.raises(KeyboardInterrupt):
                when_blocked(press_ctrl_c)
                dist.new_group()
            flags.set(0)
        flags.wait(0)
        Call("all_reduce").check()

    run_processes(2, body)


@each_mode
def test_signal_handler_that_returns_disturbs_nothing(blocking):
    flags = Flags()

    def body(rank):
        call = Call("all_reduce")
        if rank == 0:
            signal.signal(signal.SIGINT, lambda *_: flags.set(0))
            when_blocked(press_ctrl_c)
        else:
            flags.wait(0)
        call.check(blocking)

    run_ranks(2, body)


def test_signal_handler_may_destroy_the_group_and_exit():
    def give_up(group, wait):
        def leave(*_):
            dist.destroy_process_group(group)
            raise SystemExit

        signal.signal(signal.SIGINT, leave)
        with pytest.raises(SystemExit):
            when_blocked(press_ctrl_c)
            wait(group)

    waits = [
        dist.barrier,
        lambda group: [dist.barrier(group, async_op=True) for _ in range(3)][-1].wait(),
        lambda group: dist.barrier(group, async_op=True).wait(timedelta(hours=1)),
        message_waits(1, blocking=True)["send"],
    ]
    for error in rank_0_gives_up(waits, give_up):
        assert "rank 0" in error


@each_mode
def test_abort_from_another_thread_ends_every_wait(blocking):
    def give_up(group, wait):
        aborted = threading.Event()
        when_blocked(lambda: (group.abort(), aborted.set()))
        assert "rank 0: aborted" in error_of(wait, group)
        aborted.wait()

    for error in rank_0_gives_up(every_wait(blocking), give_up):
        assert "rank 0: aborted" in error


def test_destroy_needs_no_peer():
    def body(rank):
        dist.all_gather_object(pids := [None, None], os.getpid())
        if rank == 1:
            assert "rank 0 has exited or destroyed the group" in error_of(dist.barrier)
            return
        receive = dist.irecv(torch.zeros(1), 1)
        stop(pids[1])
        dist.destroy_process_group()
        os.kill(pids[1], signal.SIGCONT)
        assert "destroyed" in error_of(receive.wait)

    run_ranks(2, body)


@pytest.mark.parametrize("pending", ["collective", "send"])
def test_destroy_says_whom_its_pending_work_waits_for(pending, tmp_path):
    log = tmp_path / "log"
    log.touch()

    def body(rank):
        x = torch.full((1 << 20,), float(rank))
        if rank == 1:
            wait_until(lambda: "destroying a group waits for rank 1 to" in log.read_text())
        if pending == "collective":
            work = dist.all_reduce(x, async_op=True)
        else:
            work = dist.isend(x, 1) if rank == 0 else dist.irecv(x, 0)
        if rank == 0:
            os.dup2(os.open(log, os.O_WRONLY), 2)
            dist.destroy_process_group()
        work.wait()
        assert x.eq(pending == "collective").all()

    run_ranks(2, body)
