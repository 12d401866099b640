"""Work, futures and threads."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from faults import Flags
from ranks import run_ranks


def poll(condition):
    while not condition():
        time.sleep(0.001)


def test_work_is_complete_while_its_callback_runs():
    def body(rank):
        if rank == 1:
            flags.wait(0)
        work = dist.all_reduce(torch.ones(5), async_op=True)
        if rank == 0:
            work.get_future().add_done_callback(lambda _: flags.wait(1))
            flags.set(0)
            work.get_future().wait()
            completed = work.is_completed()
            flags.set(1)
            assert completed
        work.wait()

    flags = Flags()
    run_ranks(2, body)


def test_future_and_result_hold_the_outputs():
    def body(rank):
        tensor = torch.ones(5)
        work = dist.all_reduce(tensor, async_op=True)
        assert work.get_future().then(lambda done: done.value()[0] * 10).wait().eq(20).all()
        assert work.is_completed() and work.wait()
        assert work.result()[0].data_ptr() == tensor.data_ptr()

    run_ranks(2, body)


def test_future_carries_the_error():
    def body(rank):
        future = dist.all_reduce(torch.ones(1 + rank), async_op=True).get_future()
        with pytest.raises(RuntimeError, match="disagree"):
            future.wait()

    run_ranks(2, body)


def test_queued_calls_on_one_strided_view_see_each_others_results():
    def body(rank):
        tensor = torch.ones(6)
        works = [dist.all_reduce(tensor[::2], async_op=True) for _ in range(5)]
        dist.all_reduce(tensor[::2])
        assert all(work.is_completed() for work in works)
        assert tensor.tolist() == [64, 1] * 3

    run_ranks(2, body)


def test_callback_may_make_calls_and_wait_for_them():
    def again(future):
        tensor = future.value()[0]
        dist.all_reduce(tensor)
        return dist.all_reduce(tensor, async_op=True).get_future().wait()

    def body(rank):
        for _ in range(20):
            future = dist.all_reduce(torch.ones(3), async_op=True).get_future()
            assert future.then(again).then(again).wait()[0].eq(32).all()

    run_ranks(2, body)


def test_tensor_and_work_may_be_dropped_before_the_end():
    def body(rank):
        tensor = torch.ones(300_000)
        if rank == 1:
            dist.recv(torch.empty(0), 0)
            dist.all_reduce(tensor)
            assert tensor.eq(2).all()
            return
        storage = weakref.ref(tensor.untyped_storage())
        dist.all_reduce(tensor, async_op=True)
        del tensor
        gc.collect()
        assert storage() is not None
        dist.send(torch.empty(0), 1)
        poll(lambda: storage() is None)

    run_ranks(2, body)


def test_waits_release_the_gil():
    def body(rank):
        for wait in (dist.barrier, lambda: dist.barrier(async_op=True).wait()):
            if rank == 0:
                # Rank 1 comes only once this thread has run, well into the wait.
                threading.Timer(0.05, dist.send, (torch.ones(1), 1)).start()
            else:
                dist.recv(torch.ones(1), 0)
            wait()

    run_ranks(2, body)


def test_threads_share_one_group_and_use_their_own():
    def body(rank):
        groups = [dist.new_group() for _ in range(4)]

        def work(thread):
            for i in range(100):
                common, own = torch.ones(10), torch.full((thread + 1,), i + rank)
                dist.all_reduce(common)
                dist.all_reduce(own, group=groups[thread], async_op=True).wait()
                assert common.eq(2).all() and own.eq(2 * i + 1).all()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))

    run_ranks(2, body)


def test_receive_completes_by_itself_also_into_a_strided_view():
    def body(rank):
        tensor = torch.zeros(600_000, 2)
        if rank == 0:
            dist.send(torch.arange(600_000.0), 1)
            return
        poll(dist.irecv(tensor[:, 1], 0).is_completed)
        assert torch.equal(tensor[:, 1], torch.arange(600_000.0)) and not tensor[:, 0].any()

    run_ranks(2, body)


def test_any_source_and_tags():
    def body(rank):
        tensor = torch.tensor([rank])
        if rank > 0:
            for tag in (1, 2):
                dist.send(tensor * tag, 0, tag=tag)
            return
        for tag in (2, 1):
            got = {dist.recv(tensor, tag=tag): tensor.item() for _ in range(2)}
            assert got == {1: tag, 2: 2 * tag}

    run_ranks(3, body)


def test_batch_isend_irecv_in_any_order():
    def body(rank):
        peers = [peer for peer in range(3) if peer != rank]
        got = {(peer, tag): torch.empty(200_000) for peer in peers for tag in range(2)}
        ops = [dist.P2POp(dist.irecv, tensor, peer, tag=tag) for (peer, tag), tensor in got.items()]
        for peer, tag in reversed(got):
            ops.append(
                dist.P2POp(dist.isend, torch.full((200_000,), 10.0 * rank + tag), peer, tag=tag)
            )
        for work in dist.batch_isend_irecv(ops if rank else ops[::-1]):
            work.wait()
        assert all(tensor.eq(10 * peer + tag).all() for (peer, tag), tensor in got.items())

    run_ranks(3, body)


def test_both_ranks_send_more_than_the_ring_holds_before_receiving():
    def body(rank):
        got = torch.empty(3_000_000)
        dist.send(torch.arange(3_000_000.0) + rank, 1 - rank)
        dist.recv(got, 1 - rank)
        assert torch.equal(got, torch.arange(3_000_000.0) + 1 - rank)

    run_ranks(2, body)
