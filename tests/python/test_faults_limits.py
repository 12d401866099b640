"""Confined processes work or say what to change, and nothing grows without bound."""

import ctypes
import errno
import gc
import os
import platform
import resource
import signal
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from faults import (
    COLLECTIVES,
    Call,
    Flags,
    die,
    error_of,
    joiner,
    press_ctrl_c,
    wait_until,
    when_blocked,
)
from ranks import join, run_processes, run_ranks

import shoal

libc = ctypes.CDLL(None, use_errno=True)
MOUNTS, HOST_NAME, USERS, PIDS, NETWORK = 0x20000, 0x4000000, 0x10000000, 0x20000000, 0x40000000


def call_libc(name, *arguments):
    if getattr(libc, name)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def mount_tmpfs(folder, options=""):
    call_libc("mount", b"tmpfs", folder.encode(), b"tmpfs", 0, options.encode())


def in_container(function):
    """Calls `function` in a process with mounts, a host name and a network of its own."""

    def enter(_):
        user, group = os.getuid(), os.getgid()
        try:
            call_libc("unshare", USERS | MOUNTS | HOST_NAME | NETWORK)
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"0 {user} 1")
            Path("/proc/self/gid_map").write_text(f"0 {group} 1")
            private_tree = 0x44000
            call_libc("mount", None, b"/", None, private_tree, None)
        except OSError as error:
            return error
        function()

    if refusal := run_processes(1, enter)[0]:
        pytest.skip(f"this machine allows no namespaces: {refusal}")


SYSTEM_CALLS = {
    "x86_64": {"clone": 56, "fallocate": 285, "process_vm_readv": 310, "memfd_create": 319},
    "aarch64": {"clone": 220, "fallocate": 47, "process_vm_readv": 270, "memfd_create": 279},
}[platform.machine()] | {"pidfd_open": 434, "clone3": 435, "pidfd_getfd": 438}


def refuse(error, *names):
    """Makes system calls fail with `error` on all threads, as a container's seccomp rules do."""
    load_number, if_equal, answer, allow, fail = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
    program = [(load_number, 0, 0, 0)]
    for name in names:
        program += [(if_equal, 0, 1, SYSTEM_CALLS[name]), (answer, 0, 0, fail | error)]
    program.append((answer, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    no_new_privileges, set_filter, all_threads = 38, 1, 1
    call_libc("prctl", no_new_privileges, 1, 0, 0, 0)
    seccomp = {"x86_64": 317, "aarch64": 277}[platform.machine()]
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    call_libc("syscall", seccomp, set_filter, all_threads, header)


def work_then_lose_rank_1(rank):
    for name in COLLECTIVES:
        Call(name, count=20_000, shared=True).check()
        Call(name, count=20_000).check(blocking=False)
    dist.barrier()
    if rank == 1:
        os._exit(0)  # The first process of a PID namespace can't kill itself.
    assert "rank 1 has died" in error_of(dist.barrier)


@pytest.mark.parametrize("dev_shm", ["64 MB", "missing"])
def test_dev_shm_is_not_needed(dev_shm):
    def body(rank):
        tensor = shoal.empty(10 << 20).fill_(1)  # 40 MB on each rank.
        dist.all_reduce(tensor)
        assert tensor.min() == tensor.max() == 3
        work_then_lose_rank_1(rank)

    def job():
        mount_tmpfs("/dev/shm", "size=64m") if dev_shm == "64 MB" else mount_tmpfs("/dev")
        run_ranks(3, body)

    in_container(job)


def test_no_interface_host_name_or_proc_is_needed():
    def job():
        socket.sethostname("unknown.invalid")
        mount_tmpfs("/proc")
        mount_tmpfs("/dev/shm")  # OpenMP needs /proc to judge a file that an earlier process left.
        run_ranks(3, work_then_lose_rank_1)

    in_container(job)


def test_ranks_in_separate_pid_namespaces(tmp_path):
    def as_first_process(rank):
        assert os.getpid() == 1
        join(tmp_path / "store", rank, 3)
        work_then_lose_rank_1(rank)

    def body(rank):
        call_libc("unshare", PIDS | MOUNTS)
        mount_tmpfs("/dev/shm")  # OpenMP names a file there after the process's number.
        run_processes(1, lambda _: as_first_process(rank))

    in_container(lambda: run_processes(3, body))


@pytest.mark.parametrize("how", ["quota", "affinity", "neither"])
def test_ranks_know_whether_they_share_one_core(tmp_path, how):
    shared = how != "neither" or len(os.sched_getaffinity(0)) == 1

    def body(rank):
        if how == "affinity":  # Here, as OpenMP resets the affinity in a forked child.
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        join(tmp_path / "store", rank, 2)
        # Two ranks copy a shared tensor of this size only if they have a core each.
        dist.all_reduce(shoal.empty(64 << 10).zero_())
        (route,) = shoal.stats()["operations"]["all_reduce"]
        assert route == ("in_place" if shared else "staged")
        work_then_lose_rank_1(rank)

    def job():
        mount_tmpfs("/sys/fs/cgroup")
        Path("/sys/fs/cgroup/cpu.max").write_text(f"{50000 if shared else 'max'} 100000")
        run_processes(2, body)

    run_processes(2, body) if how == "affinity" else in_container(job)


@pytest.mark.parametrize("error", [errno.EPERM, errno.ENOSYS], ids=errno.errorcode.get)
def test_system_calls_that_sandboxes_refuse_are_not_needed(error):
    def job(_):
        refuse(error, "pidfd_open", "pidfd_getfd", "process_vm_readv", "fallocate")
        run_ranks(3, work_then_lose_rank_1)

    run_processes(1, job)


def test_refused_memfd_falls_back_to_gloo_and_says_so(tmp_path, capfd):
    def body(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        if rank == 1:
            refuse(errno.EPERM, "memfd_create")
        join(tmp_path / "store", rank, 2)
        Call("all_reduce").check()
        dist.destroy_process_group()

    run_processes(2, body)
    assert "rank 1 can't make shared memory" in capfd.readouterr().err


def descriptors():
    return [int(name) for name in os.listdir("/proc/self/fd")][:-1]


@pytest.mark.parametrize("limited", [0, 1])
def test_low_descriptor_limit_works_or_says_what_to_change(tmp_path, limited):
    def body(rank, spare):
        store = shoal.FileStore(tmp_path / str(spare), 3)
        if rank == limited:
            usual = resource.getrlimit(resource.RLIMIT_NOFILE)
            free = [fd for fd in range(1024) if not os.path.lexists(f"/proc/self/fd/{fd}")]
            resource.setrlimit(resource.RLIMIT_NOFILE, (free[spare], usual[1]))
        try:
            dist.init_process_group("shoal", store=store, rank=rank, world_size=3)
            Call("all_reduce", count=20_000, shared=rank != limited).check(blocking=False)
        except dist.DistBackendError as error:
            assert "ulimit -n" in str(error)
            return False
        finally:
            if rank == limited:
                resource.setrlimit(resource.RLIMIT_NOFILE, usual)
        return True

    worked = [all(run_processes(3, lambda rank, n=spare: body(rank, n))) for spare in range(7)]
    assert not worked[0] and worked[-1]


def test_low_address_space_limit_says_what_to_change(tmp_path):
    def body(rank):
        join(tmp_path / "store", rank, 3)
        if rank == 1:
            size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (size + (4 << 20), resource.RLIM_INFINITY))
        assert "ulimit -v" in error_of(dist.new_group)

    run_processes(3, body)


def test_no_room_for_a_threads_stack_is_not_blamed_on_the_thread_limit():
    def body(_):
        # Larger than any stack that the C library has kept from a thread that ended.
        attributes = ctypes.create_string_buffer(128)
        call_libc("pthread_attr_init", attributes)
        call_libc("pthread_attr_setstacksize", attributes, ctypes.c_size_t(1 << 30))
        call_libc("pthread_setattr_default_np", attributes)
        size = status_number("VmSize") << 10
        resource.setrlimit(resource.RLIMIT_AS, (size + (512 << 20), resource.RLIM_INFINITY))
        error = error_of(dist.new_group)
        assert "starting thread" in error and "ulimit -v" in error and "ulimit -u" not in error

    run_ranks(1, body)


@pytest.mark.parametrize("needed_for", ["group", "work", "future"])
def test_thread_limit_says_what_to_change(needed_for):
    flags = Flags()

    def need_a_thread():
        if needed_for == "group":
            dist.new_group()
        dist.barrier(async_op=True).get_future().wait()

    def body(rank):
        if needed_for == "future":
            dist.barrier(async_op=True).wait()  # Starts the group's own thread.
        if rank == 0:
            refuse(errno.EAGAIN, "clone", "clone3")
        elif needed_for != "group":
            flags.wait(0)
        with pytest.raises(RuntimeError, match="ulimit -u"):
            need_a_thread()
        flags.set(0)

    run_ranks(2, body)


def test_two_jobs_on_one_machine_never_meet(tmp_path):
    flags = Flags()

    def body(index):
        job, rank = divmod(index, 2)
        join(tmp_path / str(job), rank, 2)
        dist.all_reduce(total := torch.tensor(10**index))
        assert total == 11 * 100**job
        if index == 0:
            die()
        if index == 1:
            error_of(dist.barrier)
            return flags.set(0)
        flags.wait(0)
        Call("all_reduce").check()

    run_processes(4, body, killed={0})


def status_number(name):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name))


def test_nothing_grows_over_500_groups(tmp_path, monkeypatch):
    # The entries of torch's flight recorder outlive their groups, and fragment the heap.
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")

    def cycle(rank, index):
        join(tmp_path / str(index), rank, 2)
        call = Call("all_reduce", count=10_000, shared=index % 2)
        call.start().get_future().wait()
        dist.irecv(torch.zeros(1), rank)
        if index % 5 == 0 and rank == 1:
            dist.group.WORLD.abort()
        dist.destroy_process_group()

    def usage():
        gc.collect()
        mappings = Path("/proc/self/maps").read_text().splitlines()
        return len(descriptors()), len(mappings), status_number("VmRSS")

    def body(rank):
        for index in range(50):
            cycle(rank, index)
        files, mappings, kilobytes = usage()
        for index in range(50, 550):
            cycle(rank, index)
        # Those that linger are the endpoint's, and the allocator's.
        wait_until(lambda: status_number("Threads") <= threading.active_count() + 2)
        wait_until(lambda: usage()[0] <= files)
        assert usage()[1] <= mappings + 16  # The C library keeps some stacks and heaps.
        assert usage()[2] <= kilobytes + 4096

    run_processes(2, body)


def test_64_ranks_on_two_cores_take_4_mib_each(tmp_path):
    def body(rank):
        for name in ["all_reduce", "all_gather_into_tensor", "all_to_all_single", "broadcast"]:
            Call(name, count=300).check()
        for line in Path("/proc/self/maps").read_text().splitlines():
            if "shoal-group" in line:
                begin, end = (int(address, 16) for address in line.split()[0].split("-"))
        assert end - begin <= 64 * (4 << 20)
        dist.barrier()
        if rank == 37:
            die()
        assert "rank 37 has died" in error_of(dist.barrier)

    def on_two_cores(rank):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        join(tmp_path / "store", rank, 64)
        body(rank)

    run_processes(64, on_two_cores, killed={37})


def test_257_ranks_on_one_machine_are_refused():
    def body(_):
        store, hour = dist.HashStore(), timedelta(hours=1)
        create = shoal._C.Backend.create  # As threads, which start much sooner than processes.
        with ThreadPoolExecutor(257) as pool:
            return list(
                pool.map(
                    lambda r: error_of(create, store, r, 257, hour, [], False, None), range(257)
                )
            )

    for error in run_processes(1, body)[0]:
        assert "at most 256 ranks on one machine" in error


@pytest.mark.parametrize(("limit", "records"), [(256, 10), (96, 5)])
def test_a_group_takes_two_threads_and_a_descriptor_or_two(limit, records):
    """Call records take a sixteenth of the limit at most, and the world has one already."""

    def body(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        files, threads = len(descriptors()), status_number("Threads")
        for _ in range(10):
            dist.barrier(dist.new_group(), async_op=True).wait()
        assert len(descriptors()) - files == 10 + records
        # From 2.16 torch's flight recorder makes futures, whose thread stays for a moment.
        wait_until(lambda: status_number("Threads") - threads == 20)

    run_ranks(1, body)


def test_store_at_a_path_that_is_not_utf_8(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9")
    with pytest.raises(dist.DistStoreError, match="caf.*No such file or directory"):
        shoal.FileStore(path / "store", 1)
    store = shoal.FileStore(path, 1)
    assert store.path == str(path) and path.exists()
    with pytest.raises(dist.DistStoreError, match='caf.*timed out waiting for "key"'):
        store.wait(["key"], timedelta(milliseconds=1))


# Torch's bindings count in microseconds, which overflow at 106,751,992 days.
ENDLESS = [timedelta.max, timedelta(days=110_000_000), timedelta(days=365_000)]


@pytest.mark.parametrize("timeout", ENDLESS, ids=lambda timeout: f"{timeout.days} days")
def test_endless_timeout_waits(tmp_path, timeout):
    def body(rank):
        def late(call, *arguments, **options):
            time.sleep(0.1 * rank)
            return call(*arguments, **options)

        store = shoal.FileStore(tmp_path / "store", 2)
        store.set_timeout(timeout)
        assert store.timeout > timedelta(days=36500)
        late(store.set, f"get {rank}", "")
        store.get("get 1")
        late(store.set, f"wait {rank}", "")
        store.wait(["wait 1"], timeout)
        late(
            dist.init_process_group, "shoal", store=store, rank=rank, world_size=2, timeout=timeout
        )
        late(dist.barrier)
        assert late(dist.barrier, async_op=True).wait(timeout)
        late(dist.monitored_barrier, timeout=timeout)
        dist.group.WORLD.set_timeout(timeout)
        late(Call("all_reduce").check)
        late(dist.barrier, late(dist.new_group, timeout=timeout))
        dist.destroy_process_group()

    run_processes(2, body)


@pytest.mark.parametrize("ending", ["timeout", "ctrl-c"])
def test_frozen_store_host_does_not_hold_a_join(tmp_path, ending):
    join_job, flags = joiner("tcp", tmp_path), Flags()

    def body(rank):
        join_job(rank, 2)
        dist.broadcast(host := torch.tensor(os.getpid()), 0)
        if rank == 0:
            return flags.wait(0)
        os.kill(int(host), signal.SIGSTOP)
        try:
            threads = list(Path(f"/proc/{int(host)}/task").glob("*/status"))
            wait_until(lambda: all("(stopped)" in thread.read_text() for thread in threads))
            if ending == "timeout":
                error = error_of(dist.new_group, timeout=timedelta(seconds=0.1))
                assert "the store failed" in error and "stopped" in error
            else:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                with pytest.raises(KeyboardInterrupt):
                    when_blocked(press_ctrl_c)
                    dist.new_group()
        finally:
            flags.set(0)
            os.kill(int(host), signal.SIGCONT)

    run_processes(2, body)


def test_store_refuses_what_is_past_its_limits(tmp_path):
    store = shoal.FileStore(tmp_path / "store", 1)
    for key, value in [("k" * (65536 + 1), b""), ("key", bytes((64 << 20) + 1))]:
        with pytest.raises(dist.DistStoreError, match="at most|limit"):
            store.set(key, value)
    store.set("k" * 65536, "fits")
    assert store.get("k" * 65536) == b"fits"
