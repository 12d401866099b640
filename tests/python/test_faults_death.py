"""A rank dies, and every survivor raises an error that names it."""

import contextlib
import itertools
import os
import signal
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from faults import (
    COLLECTIVES,
    SCHEMES,
    WITH_DATA,
    Call,
    Flags,
    die,
    each_mode,
    error_of,
    joiner,
    message_waits,
    wait_until,
    when_blocked,
)
from ranks import HANG_SECONDS, join, run_processes, run_ranks
from torch.nn.parallel import DistributedDataParallel

import shoal


def die_while_they_wait(victim, wait):
    """The victim dies once the other two are asleep in `wait(rank)`. Returns their errors."""
    flags = Flags()

    def body(rank):
        if rank == victim:
            flags.wait(*{0, 1, 2} - {victim})
            die()
        when_blocked(lambda: flags.set(rank))
        return error_of(wait, rank)

    return [error for error in run_ranks(3, body, killed={victim}) if error]


@each_mode
@pytest.mark.parametrize("name", COLLECTIVES)
def test_death_ends_a_collective(name, blocking):
    victim = (list(COLLECTIVES).index(name) + blocking) % 3

    def wait(rank):
        call = Call(name)
        try:
            call.run(blocking)
        finally:
            assert call.unchanged()

    for error in die_while_they_wait(victim, wait):
        assert f"{COLLECTIVES[name]} (call 1): rank {victim} has died" in error


@pytest.mark.parametrize(
    "name, blocking", [(name, mode) for mode in (True, False) for name in message_waits(0, mode)]
)
def test_death_ends_a_wait_for_a_message(name, blocking):
    for error in die_while_they_wait(0, lambda _: message_waits(0, blocking)[name](None)):
        assert "rank 0 has died" in error


@pytest.mark.parametrize(
    "wait",
    [
        lambda _: dist.monitored_barrier(),
        lambda _: dist.all_gather_object([None] * 3, "object"),
        lambda _: dist.all_reduce(torch.eye(3).to_sparse()),
    ],
    ids=["monitored_barrier", "objects", "sparse"],
)
def test_death_ends_a_compound_call(wait):
    for error in die_while_they_wait(1, wait):
        assert "rank 1 has died" in error


@pytest.mark.parametrize("shared", [False, True], ids=["private", "shared"])
@pytest.mark.parametrize("name", WITH_DATA)
def test_death_in_mid_transfer_never_passes_for_a_result(name, shared):
    index = WITH_DATA.index(name)
    victim = index % 3

    def body(rank):
        call = Call(name, count=400_001, shared=shared)
        call.check()
        if rank == victim:
            threading.Timer(0.002 * index, die).start()
        return error_of(lambda: [call.check(blocking=i % 2) for i in itertools.count()])

    for error in filter(None, run_ranks(3, body, killed={victim})):
        assert f"rank {victim} has died" in error


def test_death_fails_everything_queued_and_everything_later():
    def body(rank):
        group = dist.new_group()
        if rank == 1:
            dist.barrier()
            die()
        works = [Call(name, group).start() for name in COLLECTIVES]
        works.append(dist.irecv(torch.zeros(1), 1, group))
        futures = [work.get_future() for work in works[::2]]
        dist.barrier()
        wait_until(lambda: all(work.is_completed() for work in works))
        for work in works:
            assert "rank 1 has died" in error_of(work.wait)
        for future in futures:
            with pytest.raises(RuntimeError, match="rank 1 has died"):
                future.wait()
        for name, blocking in itertools.product(COLLECTIVES, [True, False]):
            assert "rank 1 has died" in error_of(Call(name, group).run, blocking)

    run_ranks(3, body, killed={1})


def test_death_ends_the_backward_pass_of_ddp():
    def body(rank):
        model = DistributedDataParallel(torch.nn.Linear(4, 4))
        loss = model(torch.ones(4)).sum()
        if rank == 1:
            die()
        with pytest.raises(RuntimeError, match="rank 1 has died"):
            loss.backward()

    run_ranks(2, body, killed={1})


def test_subgroup_names_the_global_rank_and_other_groups_go_on():
    def body(rank):
        with_victim, without = dist.new_group([1, 2]), dist.new_group([0, 1])
        if rank == 2:
            die()
        if rank == 1:
            assert "rank 2 (number 1 in its group) has died" in error_of(dist.barrier, with_victim)
        Call("all_reduce", without).check()

    run_ranks(3, body, killed={2})


@pytest.mark.parametrize("ending", ["kill", "exit", "exec"])
@pytest.mark.parametrize("leaves_a_child", [False, True], ids=["alone", "with_a_child"])
def test_death_shows_before_it_is_reaped(tmp_path, ending, leaves_a_child):
    flags = Flags()

    def be_the_victim():
        join(tmp_path / "store", 0, 3)
        if leaves_a_child and os.fork() == 0:
            return flags.wait(1, 2)
        if ending == "exec":
            os.execvp("sleep", ["sleep", str(HANG_SECONDS)])
        if ending == "kill":
            die()

    def body(rank):
        if rank > 0:
            join(tmp_path / "store", rank, 3)
            assert "rank 0 has died" in error_of(dist.barrier)
            return flags.set(rank)
        if (victim := os.fork()) == 0:
            try:
                be_the_victim()
            finally:
                os._exit(0)
        flags.wait(1, 2)
        os.kill(victim, signal.SIGKILL)
        os.waitpid(victim, 0)

    run_processes(3, body)


class FatalStore(dist.Store):
    """Kills its process in place of a given write."""

    def __init__(self, store, writes):
        super().__init__()
        self.store, self.writes = store, writes

    def set(self, key, value):
        self.writes -= 1
        if self.writes < 0:
            die()
        self.store.set(key, value)

    def get(self, key):
        return self.store.get(key)

    def check(self, keys):
        return self.store.check(keys)


@pytest.mark.parametrize("writes", [2, 3, 4])
@pytest.mark.parametrize("victim", [1, 2])
def test_death_while_the_group_forms(tmp_path, victim, writes):
    def body(rank):
        store = shoal.FileStore(tmp_path / "store", 3)
        store = FatalStore(store, writes) if rank == victim else store
        return error_of(dist.init_process_group, "shoal", store=store, rank=rank, world_size=3)

    for error in filter(None, run_processes(3, body, killed={victim})):
        assert f"rank {victim} died while the group was forming" in error


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_death_while_waiting_for_a_late_rank_to_join(tmp_path, scheme, victim):
    """Over TCP the store goes with rank 0, which here exits the moment that it has raised."""
    join_job, flags = joiner(scheme, tmp_path), Flags()
    waiting = {0, 1, 2, 3}

    def body(rank):
        join_job(rank, 5)
        if rank not in waiting:
            return flags.wait(*(8 + r for r in waiting - {victim}))
        if rank == victim:
            store = dist.distributed_c10d._get_default_store().clone()
            threading.Thread(target=lambda: (wait_until(lambda: all_met(store)), die())).start()
        error = error_of(dist.new_group)
        flags.set(8 + rank)
        return error

    def all_met(store):
        """Whether every waiting rank has been shown, and has echoed, rank 0's nonce."""
        keys = [key for key in store.list_keys() if key.startswith("1/") and "shoal/rank/" in key]
        echoes = [store.get(key)[16:32] for key in keys]
        return len(echoes) == len(waiting) and len(set(echoes)) == 1 and any(echoes[0])

    for error in filter(None, run_processes(5, body, killed={victim})):
        assert f"rank {victim} died while the group was forming" in error


@pytest.mark.parametrize("name", COLLECTIVES)
def test_rank_that_finishes_its_last_call_and_dies_fails_nobody(name):
    def body(rank):
        call = Call(name, count=100_001, shared=len(name) % 2)
        call.run()
        if rank == 0:
            die()
        assert call.right()

    run_ranks(3, body, killed={0})


def test_message_outlives_its_sender():
    def body(rank):
        dist.all_gather_object(pids := [None, None], os.getpid())
        if rank == 0:
            dist.send(torch.arange(5), 1)
            die()
        wait_until(lambda: not Path(f"/proc/{pids[0]}").exists())
        dist.recv(message := torch.zeros(5, dtype=torch.int64), 0)
        assert message.tolist() == [0, 1, 2, 3, 4]

    run_ranks(2, body, killed={0})


@pytest.mark.parametrize("stage", ["joining", "idle", "busy"])
def test_job_that_is_killed_leaves_no_memory_and_its_store_works_again(tmp_path, stage):
    path, flags = tmp_path / "store", Flags()

    def doomed(rank):
        threading.Thread(target=lambda: (flags.wait(0, 1, 2), die())).start()
        with contextlib.suppress(dist.DistBackendError):
            if stage == "joining":
                when_blocked(lambda: flags.set(rank))
            join(path, rank, 4 if stage == "joining" else 3)
            call = Call("all_reduce", count=400_001, shared=rank > 0)
            call.run()
            # Memory without a name goes with its last holder.
            maps = Path("/proc/self/maps").read_text().splitlines()
            shared = [line for line in maps if " rw-s " in line and "__KMP" not in line]
            assert shared and all(line.endswith("(deleted)") for line in shared), shared
            flags.set(rank)
            while stage == "busy":
                call.run()
        threading.Event().wait()

    run_processes(3, doomed, killed={0, 1, 2})

    def again(rank):
        join(path, rank, 3)
        Call("all_reduce").check()
        dist.destroy_process_group()

    run_processes(3, again)
