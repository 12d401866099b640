"""Tensors that travel through shoal.multiprocessing, and how long they live."""

import contextlib
import dataclasses
import gc
import multiprocessing
import os
import pickle
import resource
import socket
import threading
import time
from pathlib import Path

import pytest
import torch
from children import (  # noqa: F401
    PATIENCE,
    each_context,
    fork,
    join,
    kill,
    lent_bytes,
    no_child_is_left,
    start,
    wait_until,
)

import shoal
import shoal.multiprocessing as mp


def test_has_the_standard_interface():
    assert all(hasattr(mp, name) for name in multiprocessing.__all__)
    assert mp.connection.wait is multiprocessing.connection.wait
    assert mp.get_context().get_start_method() == multiprocessing.get_start_method()
    with pytest.raises(ValueError):
        mp.get_context("teleport")
    tensor = torch.zeros(2)
    process = mp.Process(target=tensor.fill_, args=(1,))
    process.start()
    join(process)
    assert tensor.tolist() == [1, 1]
    with fork.Manager() as manager:
        assert manager.list([1, 2])[1] == 2


@dataclasses.dataclass
class Box:
    content: object


def fill_everything(argument, module, queue, joinable, simple, pipe):
    argument.content.fill_(1)
    assert type(module.weight) is torch.nn.Parameter and module.weight.requires_grad
    module.weight.data.fill_(2)
    view, whole = queue.get()
    assert view.stride() == (2, 8) and view.untyped_storage() is whole.untyped_storage()
    view.fill_(3)
    joinable.get().content.fill_(4)
    joinable.task_done()
    simple.get().fill_(5)
    pipe.recv().fill_(6)
    pipe.send(torch.full((2,), 7.0, requires_grad=True))
    raise ZeroDivisionError("the child's last words")


def test_child_fills_what_it_is_sent(context, capfd):
    tensors = [torch.zeros(2) for _ in range(4)]
    matrix, module = torch.zeros(2, 8), torch.nn.Linear(2, 1)
    queue, joinable, simple = context.Queue(), context.JoinableQueue(), context.SimpleQueue()
    pipe, child_pipe = context.Pipe()
    child = start(
        context, fill_everything, Box(tensors[0]), module, queue, joinable, simple, child_pipe
    )
    child_pipe.close()
    queue.put((matrix.t()[1::2], matrix))
    joinable.put(Box(tensors[1]))
    simple.put(tensors[2])
    pipe.send(tensors[3])
    assert pipe.poll(PATIENCE)
    reply = pipe.recv()
    joinable.join()
    join(child, exit_code=1)

    assert [tensor[1].item() for tensor in tensors] == [1, 4, 5, 6]
    assert module.weight.tolist() == [[2, 2]] and matrix.tolist() == [[0, 3] * 4] * 2
    assert reply.tolist() == [7, 7] and reply.requires_grad
    assert all(map(shoal.is_shared, [*tensors, matrix, module.weight, reply]))
    if context.get_start_method() != "forkserver":  # Its children write to the server's stderr.
        report = capfd.readouterr().err
        assert "in fill_everything" in report and "the child's last words" in report


def double(tensor):
    tensor *= 2
    return tensor + 1


def test_pool_shares_both_ways(context):
    tensors = [torch.full((3,), float(index)) for index in range(3)]
    # A worker that retires right after its task must not take its result with it.
    tasks = None if context.get_start_method() == "spawn" else 1
    with context.Pool(1, maxtasksperchild=tasks) as pool:
        results = pool.map_async(double, tensors).get(PATIENCE)
        with pytest.raises(TypeError) as raised:
            pool.apply_async(double, (None,)).get(PATIENCE)
    assert "in double" in str(raised.value.__cause__)
    assert [tensor[2].item() for tensor in tensors] == [0, 2, 4]
    assert [result[2].item() for result in results] == [1, 3, 5]
    assert all(map(shoal.is_shared, tensors + results))


def join_soon(pool):
    pool.close()
    joiner = threading.Thread(target=pool.join, daemon=True)
    joiner.start()
    joiner.join(PATIENCE)
    assert not joiner.is_alive()


def unpicklable_result():
    return torch.ones(3), torch.ones(3).untyped_storage(), lambda: None


@pytest.mark.parametrize("tasks", [None, 1])
def test_pool_goes_on_after_a_result_that_cannot_be_pickled(tasks):
    with fork.Pool(1, maxtasksperchild=tasks) as pool:
        with pytest.raises(mp.pool.MaybeEncodingError):
            pool.apply_async(unpicklable_result).get(PATIENCE)
        assert pool.apply_async(abs, (-1,)).get(PATIENCE) == 1
        join_soon(pool)


def test_pool_closes_though_a_worker_sent_a_tensor_that_nobody_reads():
    queue = fork.SimpleQueue()
    with fork.Pool(1, lambda: queue.put(torch.ones(3))) as pool:
        assert pool.apply_async(abs, (-1,)).get(PATIENCE) == 1
        join_soon(pool)


class Unreceivable:
    def __reduce__(self):
        return int, ("not a number",)


def test_pool_goes_on_after_what_cannot_be_unpickled():
    with fork.Pool(1) as pool:
        for job in (pool.apply_async(Unreceivable), pool.map_async(id, [1, Unreceivable(), 3], 1)):
            with pytest.raises(ValueError, match="not a number"):
                job.get(PATIENCE)
        assert pool.apply_async(abs, (-1,)).get(PATIENCE) == 1
        join_soon(pool)


def test_failed_send_pins_nothing():
    sender, receiver = fork.Pipe()
    gc.collect()
    before = lent_bytes()
    with pytest.raises((AttributeError, pickle.PicklingError)):
        sender.send(unpicklable_result())
    receiver.close()
    with pytest.raises(BrokenPipeError):
        sender.send(torch.ones(3))
    gc.collect()
    assert lent_bytes() <= before


def compute_in_parallel():
    torch.set_num_threads(2)
    assert torch.ones(1 << 20).mul(2).sum() == 2 << 20
    matrix = torch.eye(512) * 2
    assert (matrix @ matrix).sum() == 2048 and torch.linalg.inv(matrix).sum() == 256


def compute_on_both_sides_of_a_fork():
    compute_in_parallel()
    child = fork.Process(target=compute_in_parallel, daemon=True)
    child.start()
    compute_in_parallel()
    child.join(PATIENCE / 2)
    assert child.exitcode == 0


def test_child_can_use_openmp_and_blas_after_its_parent_has():
    join(start(fork, compute_on_both_sides_of_a_fork))


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_and_torch_shared_tensors_arrive():
    sparse, torchs = torch.eye(3).to_sparse(), torch.ones(2).share_memory_()
    address = torchs.data_ptr()
    sender, receiver = mp.Pipe()
    sender.send((sparse, torchs))
    received_sparse, received_torchs = receiver.recv()
    assert torch.equal(received_sparse.to_dense(), torch.eye(3))
    assert received_torchs.data_ptr() == torchs.data_ptr() == address


def test_shoal_tensor_stays_shared_through_the_standard_module():
    context, tensor = multiprocessing.get_context("fork"), shoal.empty(4).zero_()
    queue = context.SimpleQueue()
    child = start(context, lambda: queue.get().fill_(1))
    queue.put(tensor[2:])
    join(child)
    assert tensor.tolist() == [0, 0, 1, 1] and shoal.is_shared(tensor)


def send_and_stay(pipe, count, elements):
    for index in range(count):
        pipe.send(torch.full((elements,), index + 1))
    time.sleep(PATIENCE)


def test_receiver_outlives_its_sender_and_passes_it_on():
    onward, onward_child = fork.Pipe()
    third = start(fork, lambda: onward_child.recv().add_(10))
    pipe, child_pipe = fork.Pipe()
    sender = start(fork, send_and_stay, child_pipe, 2, 1 << 16)
    tensor, unreceived = pipe.recv(), pipe.recv_bytes()
    kill(sender)
    with pytest.raises(RuntimeError, match="sender exited or died before it was received"):
        pickle.loads(unreceived)
    shoal.record_stream(tensor, shoal.Stream())
    onward.send(tensor)
    join(third)
    assert tensor.eq(11).all()


def hold(pipe):
    tensor = pipe.recv()
    pipe.send(tensor.sum().item())
    time.sleep(PATIENCE)


def test_killed_receivers_references_are_released():
    pipe, child_pipe = fork.Pipe()
    receiver = start(fork, hold, child_pipe)
    pipe.send(torch.ones(1 << 18))
    assert pipe.recv() == 1 << 18
    held = lent_bytes()
    kill(receiver)
    assert lent_bytes() <= held - (1 << 20)


def keep_thousands():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    pipe, child_pipe = fork.Pipe()
    sender = start(fork, send_and_stay, child_pipe, 5000, 512)
    tensors = [pipe.recv() for _ in range(5000)]
    kill(sender)
    assert [tensor[-1].item() for tensor in tensors] == list(range(1, 5001))


def test_5000_tensors_fit_in_256_descriptors():
    join(start(fork, keep_thousands))


def keep_thousands_in_a_manager():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with fork.Manager() as manager:
        tensors = manager.list()
        for index in range(2000):
            tensors.append(torch.tensor(index))
        assert [tensor.item() for tensor in tensors[:]] == list(range(2000))


def test_manager_holds_2000_tensors_in_256_descriptors():
    join(start(fork, keep_thousands_in_a_manager))


def fill_and_append(tensors):
    tensors[0].fill_(1)
    tensors.append(torch.full((2,), 2.0))


def test_manager_shares_tensors(context):
    tensor = torch.zeros(2)
    with context.Manager() as manager:
        tensors = manager.list([tensor])
        join(start(context, fill_and_append, tensors))
        appended = tensors[1]
    assert tensor.tolist() == [1, 1] and appended.tolist() == [2, 2]
    assert shoal.is_shared(tensor) and shoal.is_shared(appended)


def keep_the_results_of_many_workers():
    resource.setrlimit(resource.RLIMIT_NOFILE, (96, 96))
    kept = []
    with fork.Pool(1, maxtasksperchild=1) as pool:
        with pytest.raises(RuntimeError, match="too many open files.*ulimit -n"):
            for tensor in pool.imap(torch.tensor, range(100)):
                kept.append(tensor)
        assert len(kept) >= 40 and [tensor.item() for tensor in kept] == list(range(len(kept)))
        join_soon(pool)


def test_results_of_more_workers_than_descriptors_raise():
    join(start(fork, keep_the_results_of_many_workers))


def run_out_of_descriptors_and_recover():
    with fork.Pool(1, maxtasksperchild=1) as pool:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (8, most))
        with contextlib.suppress(OSError):
            while True:
                os.dup(2)
        with pytest.raises(OSError, match="Too many open files"):
            pool.map_async(abs, range(5), 1).get(PATIENCE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        assert pool.map_async(abs, [-1, -2], 1).get(PATIENCE) == [1, 2]
        join_soon(pool)


def test_pool_that_cannot_replace_a_worker_fails_its_tasks():
    join(start(fork, run_out_of_descriptors_and_recover))


def submit_while_a_worker_fails_to_start():
    real_fork, results = os.fork, []

    def fail_once():
        os.fork = real_fork
        results.append(pool.apply_async(abs, [-2]))
        wait_until(lambda: not pool._inqueue.empty())
        raise BlockingIOError

    with fork.Pool(1, maxtasksperchild=1) as pool:
        os.fork = fail_once
        assert pool.apply(abs, [-1]) == 1
        wait_until(lambda: results)
        assert results[0].get(PATIENCE) == 2
        join_soon(pool)


def test_pool_does_not_fail_a_task_for_a_shortage_that_came_before_it():
    join(start(fork, submit_while_a_worker_fails_to_start))


def receive_with_too_many_descriptors_in_flight():
    if os.getuid() == 0:  # The limit does not hold for root.
        os.setuid(65534)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    pipe, child_pipe = fork.Pipe()
    sender = start(fork, send_and_stay, child_pipe, 1, 2)
    message = pipe.recv_bytes()
    try:
        writer, reader = socket.socketpair()
        with writer, reader:
            socket.send_fds(writer, [b"!"], [2] * 200)
            with pytest.raises(RuntimeError, match="in flight.*ulimit -n"):
                pickle.loads(message)
        assert pickle.loads(message).tolist() == [1, 1]
    finally:
        kill(sender)


def test_refusal_to_pass_a_descriptor_is_named_and_leaves_the_ticket_good():
    join(start(fork, receive_with_too_many_descriptors_in_flight))


def mapped_segments():
    """Inodes of memory that has no name, and so goes with its last process."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:shoal-tensors" in line}


def test_nothing_is_left_of_killed_processes():
    pipe, child_pipe = fork.Pipe()
    sender = start(fork, send_and_stay, child_pipe, 1, 1 << 20)
    before = mapped_segments()
    tensor = pipe.recv()
    (segment,) = mapped_segments() - before
    kill(sender)
    del tensor
    wait_until(lambda: segment not in mapped_segments())
