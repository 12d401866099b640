"""The places where a wrapper around torch's NCCL backend could differ from it, one by one."""

import gc
import os
import signal
import time
from datetime import timedelta

import gpus
import pytest
import torch
import torch.distributed as dist
from comparison import REWRITTEN, STARTS, on_both, run_job
from gpus import holding, keep_busy, only_double, run_on_gpus
from programs import values
from ranks import HANG_SECONDS
from torch.distributed import distributed_c10d

import shoal

on_each_start = pytest.mark.parametrize("start", STARTS)
only_older = pytest.mark.skipif(REWRITTEN, reason='the rewritten "nccl" can\'t do this')


def backend_of(device, group=None):
    return (group or dist.group.WORLD)._get_backend(device)


def batched(*messages, group=None):
    for work in dist.batch_isend_irecv([dist.P2POp(*message, group) for message in messages]):
        work.wait()


def meet(name):
    """A barrier that no backend takes part in."""
    store = distributed_c10d._get_default_store()
    store.set(f"{name}/{dist.get_rank()}", "")
    store.wait([f"{name}/{rank}" for rank in range(dist.get_world_size())])


def routes_of(operation):
    return set(shoal.stats()["operations"].get(operation, ()))


@on_each_start
def test_barrier_waits_for_the_stream_before_any_collective(start):
    def body(rank, device, log):
        keep_busy(device, 0.2)
        (done := torch.cuda.Event()).record()
        dist.barrier()
        return done.query()

    assert on_both(2, body, start) == [True, True]


def test_barrier_stays_on_the_host_unless_all_ranks_are_ready_for_nccl():
    def body(rank, device, log):
        for _ in range(2):
            keep_busy(device, 0.2)
            (done := torch.cuda.Event()).record()
            if work := dist.barrier(async_op=rank == 0):
                work.wait()
            assert done.query()
        return log.take()

    assert run_job("shoal", 2, body, "set_device_late") == [[], []]


def test_barrier_waits_for_the_stream_of_ranks_that_share_a_gpu():
    def body(rank, device):
        for _ in range(2):
            keep_busy(device, 0.2)
            (done := torch.cuda.Event()).record()
            dist.barrier()
            assert done.query()

    run_on_gpus((0, 0), body)


@on_each_start
@pytest.mark.parametrize("first", ["barrier", "objects"])
def test_batch_among_some_ranks_follows_any_collective(start, first):
    def body(rank, device, log):
        dist.barrier() if first == "barrier" else dist.broadcast_object_list([rank], 0)
        got = [values(9, device, 20_000) for _ in range(2)]
        for round_, x in enumerate(got):
            if rank < 2:
                sent = values(rank + round_, device, 20_000)
                batched((dist.isend, sent, 1 - rank), (dist.irecv, x, 1 - rank))
            dist.all_reduce(torch.ones(1, device=device))
        assert dist.get_backend() == "nccl" or rank == 2 or routes_of("send") == {"nccl"}
        return [x[0].item() for x in got]

    assert on_both(3, body, start) == [[2, 3], [1, 2], [10, 10]]


@pytest.mark.parametrize("start", STARTS if REWRITTEN else ["device_id"])
def test_first_messages_need_no_third_rank_and_may_be_batched_on_one_side(start):
    def body(rank, device, log):
        x = values(rank, device)
        if rank == 0:
            dist.send(x, 1)
        if rank == 1:
            batched((dist.irecv, x, 0))
        first = x[0].item()
        meet("first")
        y = values(9, device)
        batched((dist.isend, x, (rank + 1) % 3), (dist.irecv, y, (rank - 1) % 3))
        return first, y[0].item()

    assert on_both(3, body, start) == [(1, 3), (1, 1), (3, 1)]


@on_each_start
def test_messages_pass_along_overlapping_groups(start):
    def body(rank, device, log):
        edges, x = [dist.new_group([0, 1]), dist.new_group([1, 2])], values(rank, device)
        if rank > 0:
            dist.recv(x, rank - 1, edges[rank - 1])
        if rank < 2:
            dist.send(x + 10, rank + 1, edges[rank])
        return x[0].item()

    assert on_both(3, body, start) == [1, 11, 21]


@pytest.mark.parametrize("start", ["device_id", "set_device"])
def test_other_backends_make_groups_beside_it(start):
    def body(rank, device, log):
        pair, x = dist.new_group([0, 2], backend="nccl"), values(rank, device)
        if rank != 1:
            dist.all_reduce(x, group=pair)
        return x[0].item(), log.take()

    assert [value for value, _ in on_both(3, body, start)] == [4, 2, 4]


def test_groups_that_not_all_ranks_can_split_for_are_not_split():
    def body(rank, device, log):
        dist.new_group([0, 1], backend="gloo")
        if rank < 2:
            pair = dist.new_group([0, 1], use_local_synchronization=True)
            dist.all_reduce(x := values(rank, device), group=pair)
            assert x[0] == 3
        meet("done")

    run_job("shoal", 3, body, "device_id")


def test_it_makes_groups_beside_nccl():
    def body(rank, device, log):
        pair, x = dist.new_group([0, 2], backend="shoal"), values(rank, device)
        if rank != 1:
            dist.all_reduce(x, group=pair)
        return x[0].item()

    assert run_job("nccl", 3, body, "device_id") == [4, 2, 4]


@only_older
@pytest.mark.skipif(gpus.COUNT < 4, reason="needs 4 GPUs")
def test_rank_may_use_two_gpus():
    def body(rank, device, log):
        tensors = [values(rank, torch.device("cuda", gpu)) for gpu in (rank, rank + 2)]
        for tensor in tensors:
            dist.all_reduce(tensor)
        return [tensor[0].item() for tensor in tensors], log.take()

    assert on_both(2, body)[0][0] == [3, 3]


def test_split_leaves_the_parents_options_alone():
    def body(rank, device, log):
        dist.split_group(split_ranks=[[1], [0]], timeout=timedelta(seconds=77))
        options = backend_of(device).options
        return options._timeout, options.config.max_ctas, log.take()

    options = dist.ProcessGroupNCCL.Options()
    options.config.max_ctas = 3
    options._timeout = timedelta(seconds=HANG_SECONDS)
    results = on_both(2, body, "device_id", pg_options=options)
    assert results[0][:2] == (timedelta(seconds=HANG_SECONDS), 3)


def test_work_outlives_the_abort_of_stuck_groups():
    def body(rank, device, log):
        groups = [dist.group.WORLD, dist.new_group()]
        for group in groups:
            dist.all_reduce(torch.ones(1, device=device), group=group)
        torch.cuda.synchronize()
        meet("connected")
        if rank == 1:
            meet("aborted")
            return distributed_c10d._abort_process_group()
        store = distributed_c10d._get_default_store()
        first = dist.all_reduce(torch.ones(1, device=device), async_op=True)
        second = dist.all_reduce(torch.ones(1, device=device), group=groups[1], async_op=True)
        distributed_c10d._abort_process_group()
        store.set("aborted/0", "")
        torch.cuda.synchronize()
        gc.collect()
        outcomes = []
        for work in (first, second):
            try:
                outcomes.append(work.is_completed() and work.wait())
            except RuntimeError:
                outcomes.append("raised")
        return outcomes

    on_both(2, body, "device_id")


@pytest.mark.parametrize("backend", ["nccl", "shoal"])
def test_timeout_dumps_the_flight_recorder(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", str(tmp_path / "dump"))
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "100")
    monkeypatch.setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "1")

    def body(rank, device, log):
        # The dump must have the process's rank, though the first call is in a subgroup.
        alone = [dist.new_group([peer]) for peer in range(2)][rank]
        for group in (alone, None):
            dist.all_reduce(torch.ones(1, device=device), group=group)
        torch.cuda.synchronize()
        meet("connected")
        if rank == 1:
            dist.group.WORLD.set_timeout(timedelta(milliseconds=100))
            dist.all_reduce(torch.ones(3, device=device), async_op=True)
        deadline = time.monotonic() + HANG_SECONDS
        while not (tmp_path / "dump1").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    run_job(backend, 2, body, "set_device_late", killed=[0, 1])
    assert (tmp_path / "dump1").exists()


def test_what_only_nccl_can_do_is_forwarded():
    def body(rank, device, log):
        backend, x = backend_of(device), values(rank, device)
        dist.group.WORLD.set_timeout(timedelta(seconds=170))
        distributed_c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=1))
        dist.group.WORLD._enable_collectives_timing()
        work = dist.all_reduce(x, async_op=True)
        work.wait()
        torch.cuda.synchronize()
        assert work._get_duration() > 0 and backend._comm_ptr() != 0
        if rank == 0:  # Nothing runs, so no peer takes part.
            with dist._time_estimator(device=device) as estimate:
                dist.all_reduce(x)
            assert estimate.estimated_time > 0
        stats = None
        if hasattr(backend, "suspend") and REWRITTEN:
            backend.suspend()
            stats = sorted(backend.memory_stats())
            backend.resume()
        dist.all_reduce(x)
        default = distributed_c10d._get_pg_default_device().type
        return x[0].item(), backend.options._timeout, stats, default, log.take()

    assert on_both(2, body, "device_id")[0][:2] == (6, timedelta(seconds=170))


def test_shrunk_group_goes_on_with_nccl():
    def body(rank, device, log):
        dist.all_reduce(x := values(rank, device))
        x.cpu()
        store = distributed_c10d._get_default_store()
        meet("connected")
        if rank == 1:
            store.wait(["shrunk/0", "shrunk/2"])
            return distributed_c10d._abort_process_group()
        dist.shrink_group([1])
        log.take()
        dist.all_reduce(x)
        result = x[0].item(), [call for call in log.take() if call.startswith("AllReduce")]
        store.set(f"shrunk/{rank}", "")
        return result

    assert on_both(3, body, "device_id")[0][0] == 12


def test_merged_group_takes_cuda_tensors():
    def body(rank, device, log):
        store = dist.PrefixStore("merged", distributed_c10d._get_default_store())
        alone = [dist.new_group([peer]) for peer in range(2)][rank]
        merged = alone.merge_remote_group(store, 2, timedelta(seconds=HANG_SECONDS), "merged")
        merged.allreduce([x := values(rank, device)]).wait()
        result = x[0].item()
        merged.shutdown()
        return result

    assert run_job("shoal", 2, body) == [3, 3]


def test_future_of_a_batch_on_both_devices_orders_the_stream():
    def body(rank, device, log):
        on_gpu, on_cpu = values(rank, device), values(rank, "cpu")
        keep_busy(device)
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            dist.broadcast(on_gpu, 1, async_op=True)
            dist.broadcast(on_cpu, 1, async_op=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            manager.works[-1].get_future().wait()
            if not REWRITTEN:
                manager.wait()  # The older backend's future for a batch orders no stream.
            return on_gpu[0].item(), on_cpu[0].item()

    assert run_job("shoal", 2, body, "device_id") == [(2, 2)] * 2


@only_double
def test_asynchronous_call_holds_back_neither_the_host_nor_other_streams():
    def body(rank, device, log):
        x, side = values(rank, device), torch.cuda.Stream()
        dist.all_reduce(x.clone())
        torch.cuda.synchronize()
        with holding(device):
            work = dist.all_reduce(x, async_op=True)
            with torch.cuda.stream(side):
                early = x[0].item()
        work.wait()
        return early, x[0].item()

    assert on_both(2, body) == [(1, 3), (2, 3)]


@only_double
def test_job_on_the_cpu_starts_neither_cuda_nor_nccl():
    def body(rank, _, log):
        x = shoal.share_(torch.ones(100_000))
        dist.all_reduce(x)
        dist.all_gather_object([None, None], rank)
        batch = [dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, x.clone(), 1 - rank)]
        assert [work.wait() for work in dist.batch_isend_irecv(batch)] == [True, True]
        dist.barrier(dist.new_group())
        dist.destroy_process_group()
        return gpus.contexts(), torch.cuda.is_initialized(), log.take()

    assert run_job("shoal", 2, body, start=None) == [(set(), False, [])] * 2


@only_double
def test_objects_go_by_the_cpu_and_no_rank_touches_another_gpu():
    def body(rank, device, log):
        log.take()
        dist.all_gather_object(objects := [None, None], rank)
        assert objects == [0, 1] and log.take() == []
        dist.all_reduce(values(rank, device), async_op=True).get_future().wait()
        dist.barrier()
        dist.destroy_process_group()
        return gpus.contexts()

    assert run_job("shoal", 2, body) == [{0}, {1}]


def test_nccl_gets_ranks_that_share_a_gpu_if_it_is_told_to_take_them():
    def body(rank, device, log):
        dist.all_reduce(x := torch.ones(1, device=device))
        return x.item(), log.take()

    assert on_both(gpus.COUNT + 1, body)[0][0] == gpus.COUNT + 1


def test_pair_on_two_gpus_uses_nccl_though_the_group_cannot():
    def body(rank, device):
        x = values(rank, device)
        if rank > 0:
            (dist.send if rank == 1 else dist.recv)(x, 3 - rank)
            assert routes_of("send") | routes_of("recv") == {"nccl"}
        dist.barrier()
        dist.all_reduce(x)
        assert x[0] == 5 and routes_of("all_reduce") == {"staged"}

    run_on_gpus((0, 0, 1), body)


@pytest.mark.skipif(gpus.COUNT < 2, reason="needs 2 GPUs")
def test_cuda_tensor_before_set_device_is_not_silent(capfd):
    def body(rank, device, log):
        dist.broadcast(torch.ones(1, device="cuda"), 0)
        torch.cuda.set_device(device)
        with pytest.raises(dist.DistBackendError, match="GPU"):
            dist.all_reduce(torch.ones(1, device=device))

    run_job("shoal", 2, body, start=None)
    assert "share" in capfd.readouterr().err
