"""Nothing that a process of shoal.multiprocessing has sent or queued is lost when it finishes."""

import gc
import multiprocessing
import os
import pickle
import resource
import socket
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed as dist
from children import PATIENCE, each_context, fork, join, kill, no_child_is_left, start, wait_until  # noqa: F401
from ranks import join as join_group

import shoal
import shoal.multiprocessing as mp
from shoal import _datagrams, _keeper

standard_fork = multiprocessing.get_context("fork")


class Slow:
    """Keeps a queue's feeder busy until its process is ending."""

    def __reduce__(self):
        wait_until(multiprocessing.util.is_exiting)
        return str, ()


def send_every_way(queue, simple, pipe, standard, forwarded):
    matrix = torch.arange(6.0).view(2, 3)
    queue.put((Slow(), matrix, matrix.t(), forwarded))
    simple.put(torch.nn.Parameter(torch.ones(2)))
    pipe.send(torch.arange(3, dtype=torch.uint8).untyped_storage())
    pipe.close()
    standard.put(shoal.empty(2).fill_(4))
    sys.exit(3)


def test_tensors_are_received_after_their_sender_was_joined(context):
    queue, simple, (pipe, child_pipe) = context.Queue(), context.SimpleQueue(), context.Pipe()
    standard = multiprocessing.get_context(context.get_start_method()).Queue()
    mine = torch.zeros(2)
    join(start(context, send_every_way, queue, simple, child_pipe, standard, mine), exit_code=3)
    _, matrix, transposed, forwarded = queue.get(timeout=PATIENCE)
    matrix += 1
    assert transposed.tolist() == [[1, 4], [2, 5], [3, 6]]
    assert forwarded.data_ptr() == mine.data_ptr()
    parameter = simple.get()
    assert type(parameter) is torch.nn.Parameter and parameter.tolist() == [1, 1]
    assert standard.get(timeout=PATIENCE).tolist() == [4, 4]
    message = pipe.recv_bytes()
    assert pickle.loads(message).tolist() == [0, 1, 2]
    with pytest.raises(RuntimeError, match="receiving shared memory"):
        pickle.loads(message)


def test_memory_that_is_not_shoals_outlasts_its_sender_too(tmp_path):
    queue = fork.SimpleQueue()
    tensors = [
        torch.zeros(2).share_memory_(),
        torch.from_file(str(tmp_path / "file"), shared=True, size=2),
    ]
    join(start(fork, lambda: join(start(fork, queue.put, tensors))))
    for received in queue.get():
        received.fill_(1)
    assert [tensor.tolist() for tensor in tensors] == [[1, 1]] * 2


def put_range(queue, count):
    for index in range(count):
        queue.put(torch.tensor(index) if index % 10 else torch.tensor(index).share_memory_())


def test_receiver_may_race_with_the_senders_end():
    queue = fork.Queue()
    for _ in range(10):
        sender = start(fork, put_range, queue, 150)
        assert [queue.get(timeout=PATIENCE).item() for _ in range(150)] == list(range(150))
        join(sender)


def test_tensor_outlives_two_generations_and_reaches_a_third_process():
    (pipe, child_pipe), go = fork.Pipe(), fork.Event()

    def receive(pipe):
        assert go.wait(PATIENCE) and pipe.recv().tolist() == [5, 5]

    receiver = start(fork, receive, pipe)
    pipe.close()
    join(start(fork, lambda: join(start(fork, child_pipe.send, torch.full((2,), 5)))))
    time.sleep(1.2)  # The keeper looks for closed pipes meanwhile, and must not count this one.
    go.set()
    join(receiver)


def test_tensor_from_a_thread_that_outlasts_the_target_is_received():
    pipe, child_pipe = fork.Pipe()

    def send_late():
        threading.main_thread().join()
        child_pipe.send(torch.ones(2))

    join(start(fork, lambda: threading.Thread(target=send_late).start()))
    assert pipe.recv().tolist() == [1, 1]


def imported_bytes():
    return shoal.stats()["allocator"]["imported_bytes"]


def abandon_a_queue(standard):
    bystander = start(standard_fork if standard else fork, time.sleep, 2 * PATIENCE)
    before = imported_bytes()
    queue = fork.Queue()
    join(start(fork, lambda queue: queue.put(torch.ones(1 << 18)), queue))
    assert imported_bytes() == before + (1 << 20)
    del queue
    gc.collect()
    wait_until(lambda: imported_bytes() <= before)
    kill(bystander)


@pytest.mark.parametrize("standard", [False, True])
def test_tensor_that_nobody_can_receive_is_let_go(standard):
    gc.collect()
    join(start(fork, abandon_a_queue, standard))


def test_what_a_child_left_on_its_own_queue_is_not_passed_up():
    def leave_unread():
        queue = fork.SimpleQueue()
        join(start(fork, lambda: queue.put(torch.ones(2))))
        queue.put(torch.ones(2))

    def parent():
        join(start(fork, leave_unread))
        assert not _keeper._state.keeper._kept

    join(start(fork, parent))


def test_pipe_that_a_child_sent_away_still_delivers():
    pipe, child_pipe = fork.Pipe()
    has_it = fork.Event()

    def send_end(end):
        child_pipe.send(end)
        assert has_it.wait(PATIENCE)

    def make_and_send():
        reader, writer = fork.Pipe()
        join(start(fork, send_end, reader))
        writer.send(torch.ones(2))

    maker = start(fork, make_and_send)
    reader = pipe.recv()
    has_it.set()
    join(maker)
    assert reader.recv().tolist() == [1, 1]


@pytest.mark.parametrize("standard", [False, True])
def test_end_is_open_while_its_child_is_being_started(standard):
    def parent():
        class Children(set):
            def add(self, child):  # The arguments have just been dropped.
                assert not _keeper._state.pipe_ends.closed_among({name})
                super().add(child)

        multiprocessing.process._children = Children()
        ends = list(fork.Pipe())
        name = ends[0]._name
        child = (standard_fork if standard else fork).Process(target=id, args=(ends.pop(0),))
        child.start()
        join(child)
        assert _keeper._state.pipe_ends.closed_among({name})

    join(start(fork, parent))


def test_standard_process_waits_for_the_receiver_of_what_it_keeps(monkeypatch):
    monkeypatch.setattr(_keeper, "LINGER_SECONDS", PATIENCE)
    queue, joined = fork.SimpleQueue(), fork.Event()

    def middle():
        join(start(fork, lambda: queue.put(torch.ones(2))))
        joined.set()

    process = start(standard_fork, middle)
    assert joined.wait(PATIENCE)
    process.join(0.3)  # Time enough for one that would not wait to be gone.
    assert queue.get().tolist() == [1, 1]
    join(process)


def outlive_the_keeper():
    _keeper._Keeper._handle = lambda *_: sys.exit()  # Ends the thread without a word.
    fork.Process._linger_seconds = PATIENCE
    queue = fork.SimpleQueue()
    sender = start(fork, lambda: queue.put(torch.ones(2)))
    wait_until(lambda: _keeper._state.keeper._server is None)
    sender.join(0.3)  # Time enough for one that would not wait to be gone.
    assert queue.get().tolist() == [1, 1]
    join(sender)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_sender_waits_for_its_receiver_if_the_keeper_has_failed():
    join(start(fork, outlive_the_keeper))


def test_reply_is_sent_though_many_are_unread():
    server, count = _datagrams.Server(), 20
    clients = [_datagrams._open(b"") for _ in range(count)]
    server._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)

    def serve():
        for _ in range(count):
            server.answer(lambda: True)

    def ask_all():
        for client in clients:
            _datagrams._send(client, (), 0, server.address)

    threads = [threading.Thread(target=target, daemon=True) for target in (serve, ask_all)]
    for thread in threads:
        thread.start()
    threads[0].join(0.3)  # Time enough to fill the socket's buffer.
    for client in clients:
        with client:
            assert _datagrams._readable(client, PATIENCE * 1000)
            assert _datagrams._receive(client)[0] is True
    server.close()


def receive_more_messages_than_descriptors():
    def put_many(queue, sent):
        tensor = torch.ones(2).share_memory_()
        for _ in range(80):
            queue.put(tensor)
        sent.set()
        assert done.wait(PATIENCE)

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    done, queues = fork.Event(), [(fork.SimpleQueue(), fork.Event()) for _ in range(4)]
    senders = [start(fork, put_many, *each) for each in queues]
    try:
        assert all(sent.wait(PATIENCE) for _, sent in queues)
        assert sum(queue.get()[0].item() for queue, _ in queues * 80) == 320
    finally:
        done.set()
    for sender in senders:
        join(sender)


def test_keeper_leaves_descriptors_to_the_program():
    join(start(fork, receive_more_messages_than_descriptors))


def test_keeper_keeps_nothing_of_a_ticket_that_was_received_first():
    sent = shoal._C.send_storage(shoal.empty(2).untyped_storage())
    shoal._C.receive_storage(sent)
    keeper = _keeper._Keeper()
    assert keeper._keep(sent[0], sent, None) and not keeper._kept


def test_child_ends_though_its_parent_is_gone():
    pipe, child_pipe = fork.Pipe()

    def send_as_an_orphan():
        child_pipe.send(None)
        mp.parent_process().join()
        child_pipe.send(torch.ones(2))

    parent = start(fork, lambda: join(start(fork, send_as_an_orphan)))
    child_pipe.close()
    pipe.recv()
    parent.kill()
    message = pipe.recv_bytes()
    with pytest.raises(EOFError):
        pipe.recv()
    assert pickle.loads(message).tolist() == [1, 1]


class AfterItsSender:
    """Holds up the unpickling of what follows it until its sender has ended."""

    def __reduce__(self):
        return await_end_of, (mp.current_process().pid,)


def await_end_of(pid):
    def has_ended():
        try:
            with open(f"/proc/{pid}/stat") as status:
                return status.read().rpartition(")")[2].split()[0] == "Z"
        except (FileNotFoundError, ProcessLookupError):
            return True

    wait_until(has_ended)


def late_result(value):
    return AfterItsSender(), torch.as_tensor(value)


@pytest.mark.parametrize("standard", [False, True])
def test_pool_reads_a_result_after_its_worker_has_retired(standard):
    pool = (
        multiprocessing.pool.Pool(1, None, (), 1, fork) if standard else fork.Pool(1, None, (), 1)
    )
    with pool:
        results = pool.map_async(late_result, range(3), 1).get(PATIENCE)
    assert [tensor.item() for _, tensor in results] == [0, 1, 2]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="its workers can't retire")
def test_executor_reads_a_result_after_its_worker_has_retired():
    mp.set_forkserver_preload(["torch"])
    with ProcessPoolExecutor(1, mp.get_context("forkserver"), max_tasks_per_child=1) as executor:
        for value in (7, torch.tensor(7)):  # Its own queue of tasks uses torch's shared memory.
            assert executor.submit(late_result, value).result(PATIENCE)[1] == 7


def queue_copies(destination):
    scratch = torch.empty(1 << 22)
    with shoal.stream_guard(shoal.Stream()):
        for _ in range(20):
            shoal.copy_(scratch, torch.ones(1))
        shoal.copy_(destination, scratch[:2])


def test_queued_copies_run_before_the_end(context):
    destination = torch.zeros(2)
    join(start(context, queue_copies, destination))
    assert destination.tolist() == [1, 1]


def send_without_waiting(path):
    join_group(path, 0, 2)
    dist.isend(torch.arange(1 << 20, dtype=torch.int32), 1)


def receive_later(path, gone):
    join_group(path, 1, 2)
    assert gone.wait(PATIENCE)
    received = torch.empty(1 << 20, dtype=torch.int32)
    dist.recv(received, 0)
    assert torch.equal(received, torch.arange(1 << 20, dtype=torch.int32))


def test_unwaited_send_can_be_received_after_its_sender_has_gone(context, tmp_path):
    path, gone = str(tmp_path / "store"), context.Event()
    receiver = start(context, receive_later, path, gone)
    join(start(context, send_without_waiting, path))
    gone.set()
    join(receiver)


def report_to_rank_0(path, rank, turn):
    join_group(path, rank, 3)
    if rank > 0:
        assert rank == 1 or turn.wait(PATIENCE)
        return dist.send(torch.tensor([rank]), 0)
    assert [dist.recv(torch.tensor([0])) for _ in range(2)] == [1, 2]


def test_child_of_standard_multiprocessing_that_returns_has_not_died(tmp_path):
    turn = standard_fork.Event()
    server, first, second = [
        start(standard_fork, report_to_rank_0, str(tmp_path / "store"), rank, turn)
        for rank in range(3)
    ]
    join(first)
    time.sleep(0.3)  # For rank 0 to notice.
    turn.set()
    join(second)
    join(server)


def return_while_a_daemon_receives(path, errors):
    threading.excepthook = lambda failure: errors.put(str(failure.exc_value))
    join_group(path, 1, 2)
    work = dist.irecv(torch.zeros(1), 0)
    threading.Thread(target=work.wait, daemon=True).start()
    real_exit = os._exit  # The thread gets time to report an error, if it has one.
    os._exit = lambda code: (time.sleep(0.3), real_exit(code))


def test_daemon_thread_of_a_forked_child_gets_no_error_at_the_exit(tmp_path):
    path, errors, done = str(tmp_path / "store"), standard_fork.SimpleQueue(), standard_fork.Event()
    peer = start(standard_fork, lambda: (join_group(path, 0, 2), done.wait(PATIENCE)))
    join(start(standard_fork, return_while_a_daemon_receives, path, errors))
    done.set()
    join(peer)
    assert errors.empty(), errors.get()
