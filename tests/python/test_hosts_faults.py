"""Groups that span hosts: deaths, disagreements, cut links and failed joins."""

import contextlib
import os
import signal
import socket
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from faults import Flags, press_ctrl_c, stop, wait_until, when_blocked
from hosts import Hosts
from placements import (
    INTERLEAVED,
    ONE_ALONE,
    run_across,
    values,
)
from ranks import HANG_SECONDS, join, run_processes

import shoal


def meet(flags):
    """A barrier that every rank has left on return. A failure that follows can't end it on any."""
    dist.barrier()
    flags.set(dist.get_rank())
    flags.wait(*range(dist.get_world_size()))


@pytest.mark.parametrize("count", [5, 900_001])
def test_disagreement_shows_every_call_and_writes_nothing(count):
    def body(rank, _hosts):
        x = torch.ones(count + (INTERLEAVED[rank] == 1))
        with pytest.raises(dist.DistBackendError) as error:
            dist.all_reduce(x)
        assert f"rank 0, rank 2, rank 4: all_reduce({count} x" in str(error.value)
        assert f"rank 1, rank 3: all_reduce({count + 1} x" in str(error.value)
        assert (x == 1).all()

    run_across(INTERLEAVED, body)


@pytest.mark.parametrize("victim", [1, 4, 3], ids=["leader", "follower", "alone"])
@pytest.mark.parametrize("doing", ["between calls", "in a call", "awaited by recv"])
def test_a_death_is_named_on_every_host(victim, doing, tmp_path):
    flags = Flags()
    death = tmp_path / "death"

    def die(*_):
        death.write_text(str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)

    def body(rank, _hosts):
        x = torch.zeros(2 << 20)
        meet(flags)
        if rank == victim:
            time.sleep(0.1)
            if doing != "in a call":
                die()
            threading.Timer(0.1, die).start()
        with pytest.raises(dist.DistBackendError, match=f"rank {victim} has died"):
            while True:
                dist.recv(x, victim) if doing == "awaited by recv" else dist.all_reduce(x)
        assert time.monotonic() - float(death.read_text()) < 10

    run_across(ONE_ALONE, body, killed={victim})


def test_a_forked_worker_does_not_hide_a_death(tmp_path):
    flags = Flags()

    def body(rank, _hosts):
        meet(flags)
        if rank == 1:
            if os.fork() != 0:
                os.kill(os.getpid(), signal.SIGKILL)
            give_up = time.monotonic() + 20
            while not (tmp_path / "heard").exists() and time.monotonic() < give_up:
                time.sleep(0.01)
            os._exit(0)
        start = time.monotonic()
        with pytest.raises(dist.DistBackendError, match="rank 1 has died"):
            dist.barrier()
        (tmp_path / "heard").touch()
        assert time.monotonic() - start < 10

    run_across((0, 1), body, killed={1})


def test_a_child_program_does_not_hide_a_death(tmp_path):
    flags = Flags()

    def body(rank, _hosts):
        meet(flags)
        if rank == 1:
            os.system("sleep 9 >/dev/null 2>&1 &")
            (tmp_path / "death").write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError, match="rank 1 has died"):
            dist.all_reduce(torch.ones(1 << 20))
        assert time.monotonic() - float((tmp_path / "death").read_text()) < 5

    run_across((0, 1), body, killed={1})


def test_sockets_that_open_during_the_join_stay_open_in_a_child(tmp_path):
    def connect(server, opened, joined):
        while not joined.is_set() and len(opened) < 400:
            opened += [socket.create_connection(server.getsockname()), server.accept()[0]]
            for end in opened[-2:]:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                end.setblocking(False)
            time.sleep(0.002)

    with Hosts(2) as hosts:

        def body(rank):
            hosts.enter(rank)
            opened, joined = [], threading.Event()
            with socket.create_server(("127.0.0.1", 0)) as server:
                thread = threading.Thread(target=connect, args=(server, opened, joined))
                thread.start()
                join(tmp_path / "store", rank, 2)
                joined.set()
                thread.join()
            run_processes(1, lambda _: [end.getsockname() for end in opened])
            dist.barrier()

        run_processes(2, body)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_while_gloo_connects_is_named(victim, tmp_path):
    class Fatal(dist.Store):
        """Kills its process once it has published its address for Gloo."""

        def __init__(self, store, fatal):
            super().__init__()
            self._store, self._fatal = store, fatal

        def get(self, key):
            return self._store.get(key)

        def check(self, keys):
            return self._store.check(keys)

        def set(self, key, value):
            self._store.set(key, value)
            if self._fatal and "/network/0/" in key:
                os.kill(os.getpid(), signal.SIGKILL)

    with Hosts(2) as hosts:

        def body(rank):
            hosts.enter(rank)
            store = Fatal(shoal.FileStore(tmp_path / "store", 2), rank == victim)
            start = time.monotonic()
            with pytest.raises(dist.DistBackendError, match=f"rank {victim} (has )?died"):
                dist.init_process_group("shoal", store=store, rank=rank, world_size=2)
            assert time.monotonic() - start < 20

        run_processes(2, body, killed={victim})


@pytest.mark.parametrize("ending", ["destroy", "abort"])
def test_gloo_closes_with_the_group(ending, tmp_path):
    flags = Flags()

    def gloo_threads():
        names = ""
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):
                names += (task / "comm").read_text()
        return names.count("gloo")

    def body(rank):
        os.environ.update(SHOAL_ROUTE="gloo", GLOO_SOCKET_IFNAME="lo", TORCH_GLOO_LAZY_INIT="1")
        join(tmp_path / "store", rank, 2)
        dist.all_reduce(x := torch.ones(4 << 20))
        assert gloo_threads() > 0
        meet(flags)
        if ending == "destroy":
            dist.destroy_process_group()
        else:
            if rank == 0:
                threading.Timer(0.05, dist.group.WORLD.abort).start()
            with pytest.raises(dist.DistBackendError):
                while True:
                    dist.all_reduce(x)
        wait_until(lambda: gloo_threads() == 0)

    run_processes(2, body)


def test_a_death_is_heard_while_a_neighbour_is_still_busy(tmp_path):
    flags = Flags()

    def body(rank, _hosts):
        meet(flags)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        while rank == 0 and not (tmp_path / "heard").exists():
            time.sleep(0.01)
        with pytest.raises(dist.DistBackendError, match="rank 1 has died"):
            dist.barrier()
        (tmp_path / "heard").touch()

    run_across((0, 1, 0), body, killed={1})


@pytest.mark.parametrize("call", ["reduce", "broadcast", "gather", "send"])
def test_a_rank_that_has_finished_may_vanish(call):
    def body(rank, _hosts):
        x = values(rank, 900_001)
        if call == "reduce":
            dist.reduce(x, 4)
        elif call == "broadcast":
            dist.broadcast(x, 3)
        elif call == "gather":
            dist.gather(x, [torch.empty_like(x) for _ in range(5)] if rank == 4 else None, 4)
        elif rank != 4:
            dist.send(x, 4)
        else:
            time.sleep(1)
            for source in range(4):
                dist.recv(x, source)
                assert torch.equal(x, values(source, 900_001))
        os._exit(0)

    run_across(ONE_ALONE, body)


def test_a_cut_link_times_out_and_names_the_other_hosts_ranks(tmp_path):
    flags = Flags()

    def body(rank, hosts):
        meet(flags)
        dist.group.WORLD.set_timeout(timedelta(seconds=3))
        if rank == 0 and hosts.separate:
            hosts.unplug(1)
        flags.set(10 + rank)
        flags.wait(*range(10, 10 + len(INTERLEAVED)))
        if not hosts.separate and INTERLEAVED[rank] == 1:  # Loopback can't be cut: fall silent.
            while not (tmp_path / "timed out").exists():
                time.sleep(0.01)
            return
        others = "rank 0, rank 2, rank 4" if INTERLEAVED[rank] == 1 else "rank 1, rank 3"
        with pytest.raises(dist.DistBackendError, match=f"timed out.*{others}"):
            dist.all_reduce(torch.ones(1 << 20))
        (tmp_path / "timed out").touch()

    run_across(INTERLEAVED, body)


@pytest.mark.parametrize("stopped", [False, True], ids=["busy", "stopped"])
def test_a_timeout_names_only_the_late_rank_of_another_host(stopped):
    flags = Flags()

    def body(rank, _hosts):
        dist.all_gather_object(pids := [None] * 4, os.getpid())
        meet(flags)
        if rank == 3:
            return flags.wait(10, 11, 12)
        # The first host's timeout comes first, so it must find out by itself who is late.
        dist.group.WORLD.set_timeout(timedelta(seconds=HANG_SECONDS if rank == 2 else 1))
        if rank == 0 and stopped:
            stop(pids[3])
        if rank < 2:
            flags.wait(20)
        else:
            when_blocked(lambda: flags.set(20))
        try:
            with pytest.raises(shoal.GroupError) as error:
                dist.barrier()
        finally:
            flags.set(10 + rank)
            os.kill(pids[3], signal.SIGCONT)
        assert (error.value.kind, error.value.ranks) == ("timeout", [3])

    run_across((0, 0, 1, 1), body)


def test_a_root_that_waits_for_a_frozen_host_is_not_blamed_by_its_neighbour():
    flags = Flags()

    def body(rank, _hosts):
        dist.all_gather_object(pids := [None] * 3, os.getpid())
        x = torch.ones(1 << (24 if rank == 2 else 2))
        counts = [0, 4, 1 << 24] if rank == 0 else [0] * 3
        meet(flags)
        if rank < 2:
            dist.group.WORLD.set_timeout(timedelta(seconds=3))
        # Rank 1 has done its part long before rank 2's has crossed the network.
        work = dist.all_to_all_single(
            torch.empty(sum(counts)),
            x if rank else x[:0],
            counts,
            [len(x) * (rank > 0), 0, 0],
            async_op=True,
        )
        if rank == 1:
            work.wait()
            stop(pids[2])
        if rank == 2:
            return flags.wait(10, 11)
        with pytest.raises(shoal.GroupError) as error:
            dist.barrier()
        flags.set(10 + rank)
        flags.wait(10, 11)
        if rank == 1:
            os.kill(pids[2], signal.SIGCONT)
        assert (error.value.kind, error.value.ranks) == ("timeout", [2])

    run_across((0, 0, 1), body)


def test_a_host_that_waits_for_a_stopped_rank_of_a_third_is_not_blamed():
    flags = Flags()

    def body(rank, _hosts):
        dist.all_gather_object(pids := [None] * 3, os.getpid())
        meet(flags)
        if rank == 0:
            return flags.wait(10)
        if rank == 2:  # It is not in the barrier yet, only because it waits for rank 0.
            with pytest.raises(shoal.GroupError):
                dist.recv(torch.zeros(1), 0)
            return None
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        stop(pids[0])
        try:
            with pytest.raises(shoal.GroupError) as error:
                dist.barrier()
        finally:
            flags.set(10)
            os.kill(pids[0], signal.SIGCONT)
        assert (error.value.kind, error.value.ranks) == ("timeout", [0])

    run_across((0, 1, 2), body)


def test_ctrl_c_ends_a_wait_on_the_network(tmp_path):
    flags = Flags()

    def body(rank, _hosts):
        meet(flags)
        if rank == 1:
            while not (tmp_path / "interrupted").exists():
                time.sleep(0.01)
            with pytest.raises(dist.DistBackendError, match="rank 0"):
                dist.barrier()  # Rank 0 did reach this one, so it may pass.
                dist.barrier()
            return
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            when_blocked(press_ctrl_c)
            dist.barrier()
        (tmp_path / "interrupted").touch()

    run_across((0, 1), body)


def test_a_wrong_interface_on_one_rank_fails_all(tmp_path):
    with Hosts(2) as hosts:

        def body(rank):
            hosts.enter(rank % 2)
            if rank == 2:
                os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
            with pytest.raises(dist.DistBackendError, match=r"(?s)rank 2.*absent0.*IFNAME"):
                join(tmp_path / "store", rank, 3)

        run_processes(3, body)


@pytest.mark.parametrize("count", [8, 900_000])
@pytest.mark.parametrize("operation", ["all_reduce", "all_to_all"])
def test_shared_outputs_that_overlap_fail_every_host_and_change_nothing(operation, count):
    flags = Flags()

    def body(rank, _):
        both = shoal.shared_tensor(2 * count).fill_(1)
        meet(flags)
        with pytest.raises(dist.DistBackendError, match="would overlap"):
            if operation == "all_reduce":
                dist.all_reduce(both[count // 2 * (rank == 1) :][:count])
            else:
                output = both[:count] if rank < 2 else torch.ones(count)
                dist.all_to_all_single(output, torch.zeros(count))
        assert both.eq(1).all()

    run_across((0, 0, 1, 1), body)
