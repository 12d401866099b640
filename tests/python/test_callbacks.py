"""Futures' callbacks run in one order on every rank, however long each takes."""

import signal
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from faults import Flags, press_ctrl_c, wait_until, when_blocked
from ranks import run_ranks
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel


def start(group=None):
    return dist.all_reduce(torch.ones(1), group=group, async_op=True)


def total(value, group=None):
    dist.all_reduce(tensor := torch.tensor([float(value)]), group=group)
    return tensor.item()


@pytest.mark.parametrize("second_attached", ["before_its_call_ends", "after_its_call_ends"])
def test_slow_callback_is_not_overtaken(second_attached):
    flags = Flags()

    def body(rank):
        def first(_):
            time.sleep(2.5 if rank == 0 else 0)  # Longer than any time for which Shoal waits.
            return total(1)

        if rank == 1:
            flags.wait(0)
        works = [start(), start()]
        ones = works[0].get_future().then(first)
        if second_attached == "after_its_call_ends":
            flags.set(0)
            works[1].get_future().wait()
        hundreds = works[1].get_future().then(lambda _: total(100))
        flags.set(0)
        return hundreds.wait(), ones.wait()

    assert run_ranks(2, body) == [(200, 2)] * 2


def test_nested_callbacks_come_before_later_ones():
    flags = Flags()

    def body(rank):
        results = []

        def outer(_):
            time.sleep(0.1 * rank)
            start().get_future().then(inner)

        def inner(_):
            time.sleep(0.1 * (1 - rank))
            results.append(total(1))

        if rank == 1:
            flags.wait(0)
        works = [start(), start()]
        works[0].get_future().then(outer)
        last = works[1].get_future().then(lambda _: results.append(total(100)))
        flags.set(0)
        last.wait()
        return results

    assert run_ranks(2, body) == [[2, 200]] * 2


def test_one_groups_callback_does_not_hold_up_anothers():
    flags = Flags()

    def body(rank):
        groups, second_ran = [dist.new_group(), dist.new_group()], threading.Event()
        if rank == 1:
            flags.wait(0)
            return [start(group).wait() for group in groups]
        first = start(groups[0]).get_future().then(lambda _: second_ran.wait())
        start(groups[1]).get_future().then(lambda _: second_ran.set())
        flags.set(0)
        first.wait()

    run_ranks(2, body)


@pytest.mark.parametrize("how", ["wait", "wait_all", "derived", "work"])
def test_callback_may_wait_for_a_later_call(how):
    flags = Flags()

    def body(rank):
        if rank == 1:
            flags.wait(0)
            start().wait()
            flags.wait(1)
            return start().wait()
        first, second = start(), start()
        waits = {
            "wait": lambda: second.get_future().wait(),
            "wait_all": lambda: torch.futures.wait_all([future]),
            "derived": lambda: derived.wait(),
            "work": second.wait,
        }
        future = second.get_future()
        both = first.get_future().then(lambda _: (flags.set(1), waits[how]()))
        derived = future.then(lambda done: done.value()).then(lambda done: done.value())
        flags.set(0)
        both.wait()
        assert derived.wait()[0] == 2

    run_ranks(2, body)


def test_callbacks_of_two_groups_may_each_wait_for_the_others():
    flags = Flags()

    def body(rank):
        groups, both_running = [dist.new_group(), dist.new_group()], threading.Barrier(2)
        if rank == 1:
            for flag in range(2):
                flags.wait(flag)
                [work.wait() for work in [start(group) for group in groups]]
            return

        def use(other):
            both_running.wait()
            future = start(other).get_future().then(lambda done: done.value()[0].item())
            both_running.wait()
            flags.set(1)
            return future.wait()

        futures = [
            start(own).get_future().then(lambda _, other=other: use(other))
            for own, other in (groups, groups[::-1])
        ]
        flags.set(0)
        assert [future.wait() for future in futures] == [2, 2]

    run_ranks(2, body)


def test_work_waits_for_its_callbacks_as_on_gloo():
    def body(rank):
        time.sleep(0.05 * rank)
        ran, work = [], start()
        work.get_future().add_done_callback(lambda _: (time.sleep(0.1), ran.append(True)))
        work.wait()
        assert ran

    run_ranks(2, body)


@pytest.mark.parametrize("pending", [True, False])
def test_callback_gets_the_future_that_it_was_attached_to(pending):
    flags = Flags()

    def body(rank):
        if rank == 1 and pending:
            flags.wait(0)
        work = start()
        if not pending:
            work.wait()
        futures = {future := work.get_future()}
        future.add_done_callback(futures.remove)
        same = future.then(lambda done: done is future)
        flags.set(0)
        assert same.wait() and not futures

    run_ranks(2, body)


def test_callback_of_a_future_that_was_waited_for_runs_at_once():
    def body(rank):
        for _ in range(300):
            (derived := start().get_future().then(lambda _: None)).wait()
            assert derived.then(lambda _: threading.get_ident()).value() == threading.get_ident()

    run_ranks(2, body)


def test_derived_future_does_not_keep_the_tensors():
    def body(rank):
        time.sleep(0.05 * rank)
        storage = weakref.ref((tensor := torch.ones(4)).untyped_storage())
        future = dist.all_reduce(tensor, async_op=True).get_future()
        derived = future.then(lambda done: done.value()[0].sum().item())
        del tensor, future
        assert derived.wait() == 8
        wait_until(lambda: storage() is None)

    run_ranks(2, body)


def test_callback_may_chain_onto_another_groups_future():
    flags = Flags()

    def body(rank):
        other = dist.new_group()
        if rank == 1:
            for flag, group in enumerate([None, other]):
                flags.wait(flag)
                start(group).wait()
            return 2
        outer = start().get_future().then(lambda _: [start(other).get_future().then(value_of)])
        flags.set(0)
        inner = outer.wait()[0]
        flags.set(1)
        return inner.wait()

    def value_of(done):
        return done.value()[0].item()

    assert run_ranks(2, body) == [2, 2]


def test_errors_reach_derived_futures():
    def body(rank):
        time.sleep(0.05 * rank)
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            start().get_future().then(lambda _: 1 / 0).then(lambda done: done.value()).wait()
        future = dist.all_reduce(torch.ones(1 + rank), async_op=True).get_future()
        with pytest.raises(RuntimeError, match="disagree"):
            future.then(lambda done: done.value()).wait()

    run_ranks(2, body)


def test_ctrl_c_ends_a_wait_for_a_future():
    flags = Flags()

    def body(rank):
        if rank == 1:
            return flags.wait(0)
        future = start().get_future().then(lambda done: done.value())
        signal.signal(signal.SIGINT, signal.default_int_handler)
        when_blocked(press_ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            future.wait()
        flags.set(0)

    run_ranks(2, body)


@pytest.mark.parametrize("place", ["backward", "tensor_hook"])
@pytest.mark.parametrize("peer_needs", ["message", "other_group"])
def test_future_in_a_backward_pass_does_not_wait(place, peer_needs):
    def body(rank):
        other, futures = dist.new_group(), []

        def exchange():
            if peer_needs == "other_group":
                assert total(1, other) == 2
            else:
                (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)

        def communicate(gradient):
            futures.append(start().get_future().then(lambda done: done.value()[0].item()))
            exchange()
            return gradient

        class Function(torch.autograd.Function):
            forward = staticmethod(lambda _, x: x.clone())
            backward = staticmethod(lambda _, gradient: communicate(gradient))

        if rank == 1:
            exchange()
            exchange()
            return total(1)
        x = torch.ones(1, requires_grad=True)
        if place == "tensor_hook":
            x.register_hook(communicate)
        (Function.apply(x) if place == "backward" else x).sum().backward()
        exchange()
        return futures[0].wait()

    assert run_ranks(2, body) == [2, 2]


def many_buckets():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(16, 16, bias=False) for _ in range(4)]
    return DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=1e-4)


def step(model, rank, number=0):
    model.zero_grad()
    model(torch.arange(16.0).add(rank + number).sin()).square().sum().backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


def test_python_hook_overlaps_with_the_backward_pass():
    flags = Flags()

    def body(rank):
        model, armed = many_buckets(), []

        def hook(_, bucket):
            future = dist.all_reduce(bucket.buffer().div_(2), async_op=True).get_future()
            future = future.then(lambda done: done.value()[0])
            if armed and bucket.is_last():
                assert bucket.index() > 0
                flags.set(0)
            return future

        model.register_comm_hook(None, hook)
        expected = [step(model, rank) for _ in range(2)][-1]  # By then DDP has its final buckets.
        armed.append(True)
        if rank == 1:
            flags.wait(0)  # Until rank 0 has been through all its hooks.
        torch.testing.assert_close(step(model, rank), expected)

    run_ranks(2, body)


@pytest.mark.parametrize("attach", ["then", "collect_all"])
@pytest.mark.parametrize("groups", [1, 2])
def test_calls_of_hooks_and_their_callbacks_pair_up(attach, groups):
    def body(rank):
        model, other = many_buckets(), dist.new_group() if groups == 2 else None
        seen = []

        def hook(_, bucket):
            index, buffer = bucket.index(), bucket.buffer()
            time.sleep(0.02 * (rank == index % 2))
            side = dist.all_reduce(mark := torch.tensor([1.0 + index]), group=other, async_op=True)

            def callback(_):
                time.sleep(0.03 * (rank != index % 2))
                side.wait()
                seen.append((index, mark.item(), total(100 + index, other)))
                return buffer

            future = dist.all_reduce(buffer, async_op=True).get_future()
            if attach == "collect_all":
                future = torch.futures.collect_all([future])
            return future.then(callback)

        model.register_comm_hook(None, hook)
        for _ in range(3):
            step(model, rank)
        assert max(seen)[0] > 1
        assert all(row[1:] == (2 + 2 * row[0], 200 + 2 * row[0]) for row in seen), seen

    run_ranks(2, body)


def test_power_sgd_gives_the_same_gradients_whichever_rank_is_late():
    def body(rank):
        results = []
        for late in (None, 0, 1, 2):
            model = many_buckets()
            state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0)

            def hook(state, bucket, late=late):
                time.sleep(0.01 * (rank == late))
                return powerSGD_hook.powerSGD_hook(state, bucket)

            model.register_comm_hook(state, hook)
            results.append([step(model, rank, number) for number in range(5)])
        for result in results[1:]:
            torch.testing.assert_close(result, results[0], rtol=0, atol=0)
        return results[0]

    first, *others = run_ranks(3, body)
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)
