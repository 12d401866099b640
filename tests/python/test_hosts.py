"""Groups that span hosts, over torch's own Gloo. A placement lists each rank's host."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from faults import Flags, wait_until
from hosts import Hosts, bytes_sent
from ranks import join, run_processes
from torch.distributed import ReduceOp

import shoal

INTERLEAVED = (0, 1, 0, 1, 0)
ONE_ALONE = (0, 1, 0, 2, 1)
ALL_ALONE = (0, 1, 2)
# Beyond the first message, and then beyond the pipeline's three blocks.
COUNTS = (0, 1, 1001, 70_001, 900_001)


def meet(flags):
    """A barrier that every rank has left on return. A failure that follows can't end it on any."""
    dist.barrier()
    flags.set(dist.get_rank())
    flags.wait(*range(dist.get_world_size()))


def run_across(placement, body, killed=(), **options):
    """Runs `body(rank, hosts)` on every rank of the default group."""
    with Hosts(max(placement) + 1, **options) as hosts, tempfile.TemporaryDirectory() as folder:

        def run(rank):
            hosts.enter(placement[rank])
            join(os.path.join(folder, "store"), rank, len(placement))
            result = body(rank, hosts)
            if dist.is_initialized():
                dist.destroy_process_group()
            return result

        return run_processes(len(placement), run, killed)


def values(seed, count, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return ((torch.arange(count) * (2 * seed + 1) + seed) % 251 - 100).to(dtype)


def noise(seed, count, dtype=torch.float32):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed)).to(dtype)


def routes():
    return {row[1] for row in dist.group.WORLD._get_backend(torch.device("cpu")).traffic()}


def check_collectives(rank, size, count):
    root = count % size
    total = sum(values(r, count) for r in range(size))
    dist.all_reduce(x := values(rank, count))
    assert torch.equal(x, total)
    dist.reduce(x := values(rank, count), root)
    assert torch.equal(x, total if rank == root else values(rank, count))
    dist.broadcast(x := values(rank, count), root)
    assert torch.equal(x, values(root, count))

    def part(giver, taker):
        return values(giver * size + taker, count * ((giver + taker) % 3) // 4)

    def expect(parts, call):
        outputs = [torch.empty_like(p) for p in parts]
        call(outputs)
        assert all(map(torch.equal, outputs, parts))

    peers = range(size)
    expect([part(r, 0) for r in peers], lambda out: dist.all_gather(out, part(rank, 0)))
    expect(
        [part(r, rank) for r in peers],
        lambda out: dist.all_to_all(out, [part(rank, r) for r in peers]),
    )
    expect(
        [size * part(0, rank)], lambda out: dist.reduce_scatter(out[0], [part(0, r) for r in peers])
    )
    expect(
        [values(r, count) for r in peers if rank == root],
        lambda out: dist.gather(values(rank, count), out or None, root),
    )
    inputs = [values(r, count) for r in peers if rank == root]
    expect([values(rank, count)], lambda out: dist.scatter(out[0], inputs or None, root))


def check_messages(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    sends = [dist.isend(values(rank + tag, n), after, tag=tag) for tag, n in enumerate(COUNTS)]
    for tag, count in reversed(list(enumerate(COUNTS))):
        dist.recv(x := torch.empty(count), before, tag=tag)
        assert torch.equal(x, values(before + tag, count))
    for send in sends:
        send.wait()
    if rank != 0:
        dist.send(torch.tensor([rank]), 0, tag=9)
        return
    x = torch.tensor([0])
    heard = {(dist.recv(x, tag=9), x.item()) for _ in range(size - 1)}
    assert heard == {(r, r) for r in range(1, size)}


@pytest.mark.parametrize(
    ("placement", "separate"),
    [(INTERLEAVED, True), (ONE_ALONE, True), (ALL_ALONE, True), ((1, 0, 0, 1), False)],
)
def test_every_operation_is_right(placement, separate, capfd):
    size = len(placement)

    def body(rank, _hosts):
        for count in COUNTS:
            check_collectives(rank, size, count)
        assert routes() == {"gloo" if placement == ALL_ALONE else "hierarchical"}
        check_messages(rank, size)

        with pytest.raises(RuntimeError, match="BAND"):
            dist.all_reduce(torch.ones(3), ReduceOp.BAND)
        work = dist.all_reduce(x := torch.ones(5), async_op=True)
        dist.all_gather_object(objects := [None] * size, "x" * rank)
        work.wait()
        assert x.tolist() == [size] * 5
        assert objects == ["x" * r for r in range(size)]
        dist.monitored_barrier()

        for members in ([1, 2], [0, 2]):
            group = dist.new_group(members)
            if rank in members:
                dist.all_reduce(x := torch.tensor([rank]), group=group)
                assert x.item() == sum(members)

    run_across(placement, body, separate=separate)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("placement", [INTERLEAVED, (0, 1, 0, 2, 0)])
def test_sums_go_by_machine_and_round_once_at_any_size(placement):
    size = len(placement)

    def total(terms):
        machines = [[t for t, h in zip(terms, placement, strict=True) if h == m] for m in range(3)]
        return sum(sum(machine) for machine in machines if machine)

    def body(rank, _hosts):
        for count in (7, 300_001):
            for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
                wide = torch.promote_types(dtype, torch.float32)
                terms = [noise(r, count, dtype).to(wide) for r in range(size)]
                for op, expected in (
                    (ReduceOp.SUM, total(terms)),
                    (ReduceOp.AVG, total(terms) / size),
                    (
                        dist._make_nccl_premul_sum(rank + 0.5),
                        total([term * (r + 0.5) for r, term in enumerate(terms)]),
                    ),
                ):
                    dist.all_reduce(x := terms[rank].to(dtype, copy=True), op)
                    assert torch.equal(x, expected.to(dtype)), (dtype, op)

            # The sum overflows, and the mean is negative and not whole.
            dist.all_reduce(x := torch.full((count,), -(2**62) - rank**2 - rank % 2), ReduceOp.AVG)
            assert x.unique().tolist() == [-(2**62) - 6]
            dist.all_reduce(
                x := torch.full((count,), torch.nan if rank == 3 else 0.0), ReduceOp.MAX
            )
            assert x.isnan().all()

    run_across(placement, body)


def test_a_host_sends_the_tensor_once():
    x = torch.ones(4 << 20)

    def body(_rank, hosts):
        before = bytes_sent()
        dist.barrier()
        dist.all_reduce(x)
        dist.barrier()
        # Loopback counts what both hosts send.
        return (bytes_sent() - before) / x.nbytes / (1 if hosts.separate else 2)

    for sent in run_across(INTERLEAVED, body):
        assert 0.99 <= sent <= 1.1


def test_shared_tensors_have_a_copy_on_each_host():
    def body(rank, hosts):
        table = shoal.call_once_and_share(lambda: values(3, 70_001), rank=3)
        assert torch.equal(table, values(3, 70_001))
        marks = shoal.shared_tensor((len(ONE_ALONE),))
        marks[rank] = 1
        dist.barrier()
        assert marks.tolist() == [
            host == ONE_ALONE[rank] or not hosts.separate for host in ONE_ALONE
        ]
        if hosts.separate:
            dist.all_reduce(table)  # Neighbours pass the very same memory.
            assert torch.equal(table, len(ONE_ALONE) * values(3, 70_001))

    run_across(ONE_ALONE, body)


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
        assert time.monotonic() - float(death.read_text()) < 2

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


def test_every_listed_interface_carries_its_share():
    x = torch.ones(8 << 20)

    def body(rank, hosts):
        before = [bytes_sent(index) for index in range(2)]
        dist.all_reduce(x)
        assert x.eq(2).all()
        check_messages(rank, 2)
        dist.barrier()
        for index in range(2):
            assert bytes_sent(index) - before[index] > 0.4 * x.nbytes

    run_across((0, 1), body, interfaces=2)


def test_idle_groups_share_gloos_thread_and_sleep():
    def body(_rank, _hosts):
        groups = [dist.new_group() for _ in range(40)]
        time.sleep(0.2)
        before = time.process_time()
        time.sleep(1)
        share = time.process_time() - before
        for group in groups:
            dist.barrier(group)
        return share

    assert max(run_across((0, 1), body)) < 0.04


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
    def body(rank, hosts):
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        (tmp_path / str(rank)).touch()
        while len(list(tmp_path.glob("?"))) < len(INTERLEAVED):
            time.sleep(0.01)
        if hosts.separate:
            hosts.unplug(1)
        elif INTERLEAVED[rank] == 1:  # Loopback can't be cut, but a host can fall silent.
            while not (tmp_path / "timed out").exists():
                time.sleep(0.01)
            return
        others = "rank 0, rank 2, rank 4" if INTERLEAVED[rank] == 1 else "rank 1, rank 3"
        with pytest.raises(dist.DistBackendError, match=f"timed out.*{others}"):
            dist.all_reduce(torch.ones(1 << 20))
        (tmp_path / "timed out").touch()

    run_across(INTERLEAVED, body)


def test_ctrl_c_ends_a_wait_on_the_network(tmp_path):
    def body(rank, _hosts):
        if rank == 1:
            while not (tmp_path / "interrupted").exists():
                time.sleep(0.01)
            with pytest.raises(dist.DistBackendError, match="rank 0"):
                dist.barrier()  # Rank 0 did reach this one, so it may pass.
                dist.barrier()
            return
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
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


def test_ddp_and_fsdp2_train_under_torchrun():
    with Hosts(2) as hosts, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        launchers = [
            subprocess.Popen(
                [
                    *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2"),
                    *(f"--nproc-per-node={2 - host}", f"--node-rank={host}"),
                    *(f"--master-addr={hosts.address(0)}", f"--master-port={port}"),
                    Path(__file__).with_name("train_across_hosts.py"),
                ],
                preexec_fn=functools.partial(hosts.enter, host),
                stdout=subprocess.PIPE,
                text=True,
            )
            for host in range(2)
        ]
        try:
            outputs = [launcher.communicate(timeout=150)[0] for launcher in launchers]
        finally:
            for launcher in launchers:
                launcher.terminate()
    assert [launcher.returncode for launcher in launchers] == [0, 0]
    assert "".join(outputs).count("trained by hierarchical") == 3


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
