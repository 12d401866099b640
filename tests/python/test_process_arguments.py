"""What shoal.multiprocessing moves into shared memory, and what it leaves where it is."""

import array
import collections
import copy
import mmap
import os
import resource
import threading
import tracemalloc
import types
import warnings
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
import torch
import torch.distributed as dist
from children import PATIENCE, each_context, fork, join, no_child_is_left, start, wait_until  # noqa: F401
from ranks import join as join_group

import shoal
import shoal.multiprocessing as mp
from shoal import _mappings
from shoal.multiprocessing import _arguments


def fill_all(tensors):
    for tensor in tensors:
        tensor.fill_(1)


def test_memory_that_is_shared_already_stays_shared(context, tmp_path):
    on_file = np.memmap(tmp_path / "array", np.float32, "w+", offset=5000, shape=4)
    unlinked = np.memmap(tmp_path / "gone", np.float32, "w+", shape=2)
    (tmp_path / "gone").unlink()
    named = SharedMemory(create=True, size=8)
    try:
        arrays = [on_file[2:], unlinked, np.frombuffer(context.RawArray("f", 2), np.float32)]
        tensors = [
            *map(torch.from_numpy, arrays),
            torch.frombuffer(named.buf, dtype=torch.float32),
            torch.from_file(str(tmp_path / "torch file"), shared=True, size=2),
        ]
        addresses = [tensor.data_ptr() for tensor in tensors]
        child = start(context, fill_all, tensors)
        (tmp_path / "torch file").unlink()  # Before a new interpreter could open it.
        join(child)
        queue = context.Queue()
        queue.put(tensors[:2] + tensors[3:])
        for received in queue.get(timeout=PATIENCE):
            received[1] = 2
        tensors[2].share_memory_()[1] = 2
        assert [tensor.data_ptr() for tensor in tensors] == addresses
        assert [tensor.tolist() for tensor in tensors] == [[1, 2]] * 5
        assert np.fromfile(tmp_path / "array", np.float32, offset=5000).tolist() == [0, 0, 1, 2]
    finally:
        named.unlink()


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("mode", ["r", "c"])
def test_file_that_is_not_to_be_written_is_not(mode, tmp_path):
    np.arange(3.0).tofile(tmp_path / "array")
    tensor = torch.from_numpy(np.memmap(tmp_path / "array", np.float64, mode))
    address = tensor.data_ptr()
    join(start(fork, torch.testing.assert_close, tensor, torch.arange(3.0).double()))
    assert tensor.data_ptr() == address
    sender, receiver = mp.Pipe()
    sender.send(tensor)
    assert receiver.recv().add_(1).tolist() == [1, 2, 3]
    assert np.fromfile(tmp_path / "array").tolist() == [0, 1, 2]
    assert tensor.tolist() == {"r": [0, 1, 2], "c": [1, 2, 3]}[mode]


def test_private_mapping_of_torchs_is_sent(tmp_path):
    (tmp_path / "file").write_bytes(b"\1\2")
    tensor = torch.from_file(str(tmp_path / "file"), shared=False, size=2, dtype=torch.uint8)
    sender, receiver = mp.Pipe()
    sender.send(tensor)
    assert receiver.recv().add_(1).tolist() == tensor.tolist() == [2, 3]
    assert (tmp_path / "file").read_bytes() == b"\1\2"


def test_anonymous_shared_memory_goes_by_fork_or_as_a_copy():
    memory = mmap.mmap(-1, 2)
    tensor = torch.frombuffer(memory, dtype=torch.uint8)
    join(start(fork, tensor.fill_, 7))
    sender, receiver = mp.Pipe()
    with pytest.warns(UserWarning, match="gets a copy"):
        sender.send(tensor)
    tensor += 1
    assert receiver.recv().tolist() == [7, 7] and list(memory[:]) == [8, 8]


def put_temporary_arrays(queue):
    for index in range(4):
        queue.put(torch.frombuffer(fork.RawArray("f", 4), dtype=torch.float32).fill_(index))


def test_message_outlasts_a_raw_array():
    queue = fork.SimpleQueue()
    join(start(fork, put_temporary_arrays, queue))
    assert [queue.get()[0].item() for _ in range(4)] == [0, 1, 2, 3]


def check_later(tensor, value, go):
    assert go.wait(PATIENCE) and tensor.item() == value


def test_argument_outlasts_a_raw_array(context):
    def temporary(value):
        return torch.frombuffer(context.RawArray("f", 1), dtype=torch.float32).fill_(value)

    go = context.Event()
    children = [start(context, check_later, temporary(value), value, go) for value in (1, 2)]
    temporary(3)
    go.set()
    for child in children:
        join(child)


def test_raw_array_that_was_an_argument_is_sent_as_a_copy():
    array = fork.RawArray("f", 1)
    tensor = torch.frombuffer(array, dtype=torch.float32)
    join(start(fork, tensor.fill_, 1))
    sender, receiver = mp.Pipe()
    with pytest.warns(UserWarning, match="gets a copy"):
        sender.send(tensor)
    tensor += 1
    assert receiver.recv().item() == 1 and array[0] == 2


class Gate:
    """Holds up a queue's feeder."""

    def __init__(self):
        self.open = threading.Event()

    def __reduce__(self):
        assert self.open.wait(PATIENCE)
        return str, ()


def put_and_close(path, was_argument):
    named = SharedMemory(create=True, size=1 << 20)
    tensors = [
        torch.frombuffer(named.buf, dtype=torch.float32).fill_(3),
        torch.from_numpy(np.memmap(path, np.float32, "w+", shape=4)).fill_(3),
    ]
    if was_argument:
        join(start(fork, len, tensors))
    queue, gate = fork.Queue(), Gate()
    queue.put((gate, tensors))
    named.unlink()
    named.close()
    gate.open.set()
    wait_until(lambda: not queue.empty())
    path.unlink()
    assert [tensor[-1].item() for tensor in queue.get()[1]] == [3, 3]


@pytest.mark.parametrize("was_argument", [False, True])
def test_message_outlasts_its_mapping_and_file(was_argument, tmp_path):
    join(start(fork, put_and_close, tmp_path / "array", was_argument))


def test_argument_that_a_child_sends_back_is_still_on_its_file(context, tmp_path):
    array = np.memmap(tmp_path / "array", np.uint8, "w+", shape=1)
    queue = context.SimpleQueue()
    join(start(context, queue.put, torch.from_numpy(array)))
    queue.get().fill_(5)
    assert array[0] == 5


def test_arguments_may_map_hundreds_of_files(context, tmp_path):
    paths = [tmp_path / str(index) for index in range(300)]
    tensors = [torch.from_file(str(path), True, 1, dtype=torch.uint8) for path in paths]
    join(start(context, fill_all, tensors))
    assert {path.read_bytes() for path in paths} == {b"\1"}


def test_file_that_was_replaced_on_the_way_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(_mappings, "_MOST_OPEN_FILES", 0)
    tensor = torch.from_numpy(np.memmap(tmp_path / "array", np.uint8, "w+", shape=4))
    join(start(fork, len, tensor))
    sender, receiver = mp.Pipe()
    sender.send(tensor)
    (tmp_path / "other").write_bytes(b"1234")
    (tmp_path / "other").replace(tmp_path / "array")
    with pytest.raises(RuntimeError, match="array: it has been replaced"):
        receiver.recv()


def keep_many_rows(path):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    rows = np.memmap(path, np.int64, "w+", shape=(300, 100))
    sender, receiver = fork.Pipe()
    received = []
    tensors = list(map(torch.from_numpy, rows))
    join(start(fork, len, tensors))
    for index, tensor in enumerate(tensors):
        sender.send(tensor)
        received.append(receiver.recv().fill_(index))
    assert rows[:, -1].tolist() == list(range(300))
    received.clear()
    with open("/proc/self/maps") as maps:
        assert maps.read().count(str(path)) == 1


def test_mapped_tensors_take_no_descriptors_and_are_unmapped(tmp_path):
    join(start(fork, keep_many_rows, tmp_path / "rows"))


def test_fork_copies_no_buffer(tmp_path):
    size = 16 << 20
    buffers = [
        np.memmap(tmp_path / "array", np.uint8, "w+", shape=size),
        np.zeros(size)[::2],
        np.zeros(size // 8, "datetime64[s]"),
        array.array("b", bytes(size)),
        bytearray(size),
    ]
    tracemalloc.start()
    try:
        child = start(fork, len, buffers)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    join(child)
    assert peak < size // 4


class Forgetful:
    def __init__(self, kept, forgotten):
        self.kept, self.forgotten = kept, forgotten

    def __getstate__(self):
        return {"kept": self.kept}


@pytest.mark.filterwarnings("ignore:Sparse", "ignore:TypedStorage")
def test_fork_shares_what_pickling_would():
    tensors = [torch.zeros(1) for _ in range(8)]
    deep = tensors[0]
    for _ in range(3000):
        deep = [types.SimpleNamespace(inner={"key": deep})]
    objects = np.empty(1, object)
    objects[0] = tensors[1]
    cycle = collections.deque([tensors[2], lambda: None, os, (x for x in ()), Forgetful])
    cycle.append(cycle)
    forgotten, compressed = torch.zeros(1), torch.eye(2).to_sparse_csr()
    arguments = [
        *(deep, tensors[3], objects, cycle, {tensors[4]}, tensors[5].fill_, tensors[6].storage()),
        *(Forgetful(tensors[7], forgotten), compressed, torch.nn.LazyLinear(1), deep),
    ]
    join(start(fork, lambda _: [tensor.fill_(8) for tensor in tensors], arguments))
    assert [tensor.item() for tensor in tensors] == [8] * 8
    assert shoal.is_shared(compressed.values()) and not shoal.is_shared(forgotten)


class Endless:
    def __getstate__(self):
        return Endless()


def test_fork_warns_of_an_argument_without_end(monkeypatch):
    monkeypatch.setattr(_arguments, "_DEEPEST", 1000)
    with pytest.warns(UserWarning, match="without end"):
        join(start(fork, id, Endless()))


def train(path, rank, model, copied, warned):
    join_group(path, rank, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):  # A rank may wrap its own model again.
            torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model) if copied else model)
    warned[rank] = any("copy.deepcopy(model)" in str(each.message) for each in caught)
    dist.destroy_process_group()


def warns(context, path, models, copied=False):
    import torch._dynamo  # noqa: F401  DDP does, which would take each forked rank seconds.

    warned = torch.zeros(2, dtype=torch.bool)
    ranks = [
        start(context, train, str(path), rank, models[rank], copied, warned) for rank in (0, 1)
    ]
    for rank in ranks:
        join(rank)
    return warned.any()


def test_ddp_warns_of_ranks_that_train_the_same_memory(context, tmp_path):
    assert warns(context, tmp_path / "store", [torch.nn.Linear(2, 2)] * 2)


def wrap_without_a_store(path, rank, model):
    def unregistered(group):
        raise ValueError("the group is not registered")

    join_group(path, rank, 2)
    dist.distributed_c10d._get_process_group_store = unregistered
    torch.nn.parallel.DistributedDataParallel(model)


def test_ddp_needs_no_store_for_the_warning(tmp_path):
    import torch._dynamo  # noqa: F401

    path, model = str(tmp_path / "store"), torch.nn.Linear(2, 2)
    for rank in [start(fork, wrap_without_a_store, path, rank, model) for rank in (0, 1)]:
        join(rank)


def test_ddp_is_silent_if_each_rank_has_its_own_parameters(tmp_path):
    models = [torch.nn.Linear(2, 2) for _ in range(2)]
    models[0].weight = models[1].weight.requires_grad_(False)  # Sharing what is frozen is fine.
    assert not warns(fork, tmp_path / "own", models)
    assert not warns(fork, tmp_path / "copied", models[:1] * 2, copied=True)
