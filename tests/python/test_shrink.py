"""`dist.shrink_group`. The agreement itself is tested in C++, and by the soak test."""

import os
import re
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from faults import SCHEMES, Call, Flags, die, error_of, joiner, wait_until, when_blocked
from hosts import Hosts
from ranks import HANG_SECONDS, join, run_processes, run_ranks
from stores import FolderStore
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.distributed_c10d import SHRINK_ABORT, _get_default_store
from torch.nn.parallel import DistributedDataParallel

import shoal


def failure_of(function, *arguments, **options):
    with pytest.raises(shoal.GroupError) as caught:
        function(*arguments, **options)
    return caught.value


def gather(value, group=None):
    dist.all_gather_object(values := [None] * dist.get_world_size(group), value, group)
    return values


def set_timeout(seconds):
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    backend._set_default_timeout(timedelta(seconds=seconds))


def check_whole_world(size):
    """What a program does with a default group, all of which needs its store or its numbering."""
    assert dist.get_world_size() == size
    assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(size))
    Call("broadcast", root=size - 1).check()
    for backend in (None, "gloo"):
        Call("all_reduce", dist.new_group(backend=backend)).check()
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([float(dist.get_rank())])).backward()
    assert model.module.weight.grad.item() == pytest.approx((size - 1) / 2)


def kill_rank_zero_twice(rank, flags):
    for victim in (0, 1):
        flags.set(4 * victim + rank)
        if rank == victim:
            flags.wait(*range(4 * victim + victim, 4 * victim + 4))
            die()
        error = failure_of(dist.barrier)
        assert (error.kind, error.ranks) == ("died", [0])
        assert dist.shrink_group(error.ranks) is dist.group.WORLD
        assert gather(rank) == list(range(victim + 1, 4))
        check_whole_world(3 - victim)
    dist.destroy_process_group()


@pytest.mark.parametrize("scheme", SCHEMES[:2])
def test_the_host_of_the_store_dies_twice(scheme, tmp_path):
    enter, flags = joiner(scheme, tmp_path), Flags()

    def body(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        enter(rank, 4)
        dist.new_group(backend="gloo")  # Leaves keys under the name that the next group gets.
        kill_rank_zero_twice(rank, flags)

    run_processes(4, body, killed={0, 1})


def test_the_host_of_the_store_dies_twice_across_hosts(tmp_path):
    placement, flags = (0, 1, 2, 1), Flags()
    with Hosts(3) as hosts:
        on_loopback = joiner("tcp", tmp_path)

        def body(rank):
            hosts.enter(placement[rank])
            if hosts.separate:
                address = f"tcp://{hosts.address(0)}:29500"
                dist.init_process_group("shoal", init_method=address, rank=rank, world_size=4)
            else:
                on_loopback(rank, 4)
            kill_rank_zero_twice(rank, flags)

        run_processes(4, body, killed={0, 1})


def test_a_store_whose_new_host_has_died_says_so(tmp_path):
    enter, flags = joiner("tcp", tmp_path), Flags()

    def body(rank):
        enter(rank, 3)
        if rank == 0:
            return flags.wait(2)
        dist.shrink_group([0])
        host = gather(os.getpid())[0]
        if rank == 1:
            die()
        flags.set(2)
        wait_until(lambda: not Path(f"/proc/{host}").exists())
        with pytest.raises(dist.DistStoreError, match="opening the group's store"):
            _get_default_store().set("key", "value")

    run_processes(3, body, killed={1})


def test_a_rank_dies_while_the_others_wait_for_it():
    flags = Flags()

    def body(rank):
        if rank == 1:
            die()
        ranks = failure_of(dist.barrier).ranks
        if rank == 2:
            flags.wait(0, 3)
            die()
        when_blocked(lambda: flags.set(rank))
        dist.shrink_group(ranks)
        assert dist.get_process_group_ranks(dist.group.WORLD) == [0, 1]
        return gather(rank)

    assert run_ranks(4, body, killed={1, 2}) == [[0, 3], None, None, [0, 3]]


@pytest.mark.parametrize("flag", [0, SHRINK_ABORT])
def test_a_healthy_group_shrinks(flag):
    flags = Flags()

    def body(rank):
        if rank == 1:
            flags.wait(0, 2)
            error_of(dist.barrier)
            assert "rank 1 has been excluded" in error_of(dist.shrink_group, [0])
            return
        old = dist.group.WORLD
        dist.shrink_group([1], shrink_flags=flag)
        assert gather(rank) == [0, 2]
        assert "destroyed" in error_of(lambda: old.barrier().wait())
        flags.set(rank)

    run_ranks(3, body)


@pytest.mark.parametrize("in_subgroup", [False, True], ids=["default", "subgroup"])
@pytest.mark.parametrize("pending", ["collective", "send"])
def test_work_that_needs_an_excluded_rank_does_not_hold_up_the_shrink(pending, in_subgroup):
    flags = Flags()

    def body(rank):
        group = dist.new_group() if in_subgroup else None
        if rank == 2:
            return flags.wait(0, 1)
        x = torch.ones(1 << 20)
        if pending == "send":
            work = dist.isend(x, 2, group)
        else:
            work = dist.all_reduce(x, group=group, async_op=True)
        dist.shrink_group([2])
        assert failure_of(work.wait).ranks == [2]
        assert gather(rank) == [0, 1]
        flags.set(rank)

    run_ranks(3, body)


def test_a_store_that_is_written_in_python_is_kept(tmp_path):
    def body(rank):
        store = FolderStore(tmp_path)
        dist.init_process_group("shoal", store=store, rank=rank, world_size=3)
        if rank < 2:
            dist.shrink_group([2])
            Call("all_reduce", dist.new_group()).check()
        dist.destroy_process_group()

    run_processes(3, body)


def hook_that_handles_errors(_, bucket):
    future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return future.then(lambda f: f.value()[0]).then(lambda _: bucket.buffer())


@pytest.mark.parametrize(
    "hook",
    [default_hooks.fp16_compress_hook, powerSGD_hook.powerSGD_hook, hook_that_handles_errors],
)
def test_a_death_under_a_python_hook_keeps_its_ranks(hook):
    def body(rank):
        model = DistributedDataParallel(torch.nn.Linear(32, 32))
        compresses = hook is powerSGD_hook.powerSGD_hook
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2) if compresses else None
        model.register_comm_hook(state, hook)
        for _ in range(3):
            model(torch.ones(32)).sum().backward()
        loss = model(torch.ones(32)).sum()
        if rank == 2:
            if compresses:  # The hook's first call ends, and one that a callback makes does not.
                dist.all_reduce(torch.ones(32))
            die()
        if hook is hook_that_handles_errors:
            return loss.backward()
        dist.shrink_group(failure_of(loss.backward).ranks)
        assert gather(rank) == [0, 1]

    run_ranks(3, body, killed={2})


def test_a_survivor_that_is_late_is_named_in_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_WARN_AFTER", "0.2")
    (log := tmp_path / "log").touch()

    def body(rank):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
        if rank == 1:
            wait_until(lambda: "rank 0 has waited 200ms for rank 1 in a shrink" in log.read_text())
        if rank < 2:
            dist.shrink_group([2])

    run_ranks(3, body)


def test_abort_ends_the_calls_of_other_survivors():
    flags = Flags()

    def body(rank):
        pair = dist.new_group([0, 2])
        flags.set(3 + rank)
        flags.wait(3, 4, 5)
        if rank == 1:
            return flags.wait(0)
        excluded = [1] if rank == 0 else failure_of(dist.barrier, pair).ranks
        dist.shrink_group(excluded, shrink_flags=SHRINK_ABORT)
        assert gather(rank) == [0, 2]
        flags.set(0)

    run_ranks(3, body)


def test_a_death_in_one_subgroup_ends_the_waits_in_another():
    flags = Flags()

    def body(rank):
        groups = {1: dist.new_group([1, 2]), 0: dist.new_group([0, 1])}
        flags.set(rank)
        if rank == 2:
            flags.wait(0, 1)
            die()
        dist.shrink_group(failure_of(dist.barrier, groups[rank]).ranks)
        return gather(rank)

    assert run_ranks(3, body, killed={2}) == [[0, 1], [0, 1], None]


def test_a_subgroup_takes_its_own_ranks_and_keeps_the_global_ones(tmp_path):
    enter, flags = joiner("tcp", tmp_path), Flags()

    def body(rank):
        enter(rank, 5)
        group = dist.new_group([0, 2, 3, 4])
        flags.set(rank)
        for victim, survivors in ((0, [2, 3, 4]), (3, [2, 4])):
            if rank == victim:
                flags.wait(*(range(5) if victim == 0 else (12, 14)))
                die()
            if rank == 1:
                break
            error = failure_of(dist.barrier, group)
            assert error.ranks == [victim]
            group = dist.shrink_group([dist.get_group_rank(group, victim)], group)
            assert dist.get_process_group_ranks(group) == gather(rank, group) == survivors
            dist.broadcast(value := torch.tensor(rank), src=4, group=group)
            assert (value.item(), dist.get_rank()) == (4, rank)
            flags.set(10 + rank)
        count = dist.distributed_c10d._world.group_count
        dist.destroy_process_group()
        return count

    counts = run_processes(5, body, killed={0, 3})
    assert counts[1] == counts[2] == counts[4], "the next new_group would have different names"


def test_two_subgroups_of_the_same_ranks_shrink():
    flags = Flags()

    def body(rank):
        groups = [dist.new_group([0, 1, 2]) for _ in range(2)]
        if rank == 2:
            return flags.wait(0, 1)
        groups = [dist.shrink_group([2], group) for group in groups]
        assert [gather(rank, group) for group in groups] == [[0, 1], [0, 1]]
        flags.set(rank)
        return [group.group_name for group in groups]

    first, second, _ = run_ranks(3, body)
    assert first == second and len(set(first)) == 2


def test_a_stopped_rank_gets_an_error_and_damages_nothing():
    flags = Flags()

    def body(rank):
        pid = gather(os.getpid())[0]
        call = Call("all_reduce", count=1 << 20, shared=True)
        if rank == 0:
            when_blocked(lambda: (flags.set(0), os.kill(os.getpid(), signal.SIGSTOP)))
            error_of(call.run)
            assert "rank 0 has been excluded" in error_of(dist.shrink_group, [1, 2])
            return flags.set(3)
        flags.wait(0)
        wait_until(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text())
        set_timeout(0.2)
        assert failure_of(call.run).kind == "timeout"
        set_timeout(HANG_SECONDS)
        dist.shrink_group([0])
        call.scribble()
        dist.barrier()
        if rank == 1:
            os.kill(pid, signal.SIGCONT)
        flags.wait(3)
        assert call.scribbled()
        Call("all_reduce", count=1 << 20, shared=True).check()

    run_ranks(3, body)


def test_of_two_sides_of_a_cut_link_one_goes_on(tmp_path):
    flags = Flags()
    with Hosts(2) as hosts:
        if not hosts.separate:
            pytest.skip("a link can be cut only between network namespaces")

        def body(rank):
            hosts.enter(min(rank, 1))
            join(tmp_path / "store", rank, 3)
            flags.set(rank)
            if rank > 0:
                flags.wait(3)
                dist.shrink_group([0])
                assert gather(rank) == [1, 2]
                flags.set(3 + rank)
                return flags.wait(6)
            flags.wait(1, 2)
            hosts.unplug(0)
            flags.set(3)
            set_timeout(0.2)
            assert "no majority" in error_of(dist.shrink_group, [1, 2])
            # The others have destroyed the old group, which must not look like their death.
            flags.wait(4, 5)
            hosts.plug(0)
            set_timeout(HANG_SECONDS)
            assert "rank 0 has been excluded" in error_of(dist.shrink_group, [1, 2])
            flags.set(6)

        run_processes(3, body)


def test_ctrl_c_ends_the_wait_for_other_survivors():
    flags = Flags()

    def body(rank):
        if rank > 0:
            return flags.wait(0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        when_blocked(lambda: os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            dist.shrink_group([1])
        flags.set(0)

    run_ranks(3, body)


def test_the_example():
    example = Path(__file__).parents[2] / "examples" / "recover.py"
    output = subprocess.check_output([sys.executable, example], text=True, timeout=HANG_SECONDS)
    assert (output.count("rank 2 has died"), output.count("rank 0 has died")) == (3, 2)
    ends = re.findall(r"finished step 60 in a group of 2, off by (\S+), with weights (\w+)", output)
    assert len(ends) == 2 and ends[0] == ends[1] and float(ends[0][0]) < 1e-3
