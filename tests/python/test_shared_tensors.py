"""Shoal's tensors within one process."""

import copy
import gc
import io
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import shoal


def round_trip(value):
    return pickle.loads(ForkingPickler.dumps(value))


def allocated_bytes():
    return shoal.stats()["allocator"]["allocated_bytes"]


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("size", [(), (0,), (5,), (2, 3), ((2, 3),), ([4, 0],), ((),)])
@pytest.mark.parametrize("dtype", [None, torch.bool, torch.bfloat16, torch.complex128])
def test_empty_is_like_torchs(size, dtype):
    expected = torch.ones(*size or [()], dtype=dtype)
    tensor = shoal.empty(*size, dtype=dtype, device="cpu").fill_(1)
    for each in (tensor, round_trip(tensor)):
        torch.testing.assert_close(each, expected, check_stride=True)
        assert shoal.is_shared(each) and each.is_shared()
    assert not shoal.is_shared(expected) and not expected.is_shared()


def test_bad_arguments_raise():
    with pytest.raises(ValueError, match="CPU or CUDA, not 'meta'"):
        shoal.empty(1, device="meta")
    with pytest.raises(RuntimeError, match="negative"):
        shoal.empty(-1)
    with pytest.raises(RuntimeError, match="overflow"):
        shoal.empty(1 << 40, 1 << 40)
    with pytest.raises(TypeError):
        shoal.empty(1.5)
    with pytest.raises(TypeError, match="dtype"):
        shoal.empty(1, dtype="float32")
    with pytest.raises(TypeError, match="dense"):
        shoal.share_(torch.eye(2).to_sparse())
    with pytest.raises(ValueError, match="meta"):
        shoal.share_(torch.empty(2, device="meta"))
    with pytest.raises(TypeError, match="tensor"):
        shoal.is_shared([1])
    assert not shoal.is_shared(torch.eye(2).to_sparse())


def test_request_beyond_the_machine_raises_with_its_size():
    with pytest.raises(torch.OutOfMemoryError, match=str(1 << 46)):
        shoal.empty(1 << 46, dtype=torch.uint8)


def test_share_moves_the_storage_with_its_views():
    tensor = torch.arange(12.0)
    view = tensor[1::2]
    stale = tensor.numpy()
    assert shoal.share_(view) is view
    address = tensor.data_ptr()
    assert shoal.is_shared(tensor) and shoal.share_(tensor).data_ptr() == address
    view.zero_()
    assert tensor.tolist() == [0, 0, 2, 0, 4, 0, 6, 0, 8, 0, 10, 0]
    overwriters = [torch.full((12,), -1.0) for _ in range(50)]
    assert stale.tolist() == list(range(12)) and overwriters


def test_share_memory_leaves_it_in_place():
    module = torch.nn.Linear(3, 2)
    addresses = [shoal.share_(parameter).data_ptr() for parameter in module.parameters()]
    module.share_memory()
    module.weight.data[1].share_memory_()
    assert [parameter.data_ptr() for parameter in module.parameters()] == addresses


def test_numpy_and_dlpack_do_not_copy():
    tensor = shoal.empty(6).zero_()
    array, capsule = tensor.numpy(), np.from_dlpack(tensor)
    for alias in (torch.from_numpy(array[2:]), torch.from_dlpack(tensor[2:])):
        assert shoal.is_shared(alias)
        round_trip(alias).add_(1)
    del tensor
    shoal.empty(6).fill_(9)
    assert array.tolist() == capsule.tolist() == [0, 0, 2, 2, 2, 2]


def test_pickling_keeps_views_flags_and_types():
    base = shoal.share_(torch.arange(24.0) * (1 + 2j))
    real = torch.view_as_real(base)
    originals = [
        base.view(4, 6).t()[1:, ::2],
        base[3].expand(5),
        base.conj(),
        base.conj().imag,
        real.detach().requires_grad_(),
        torch.nn.Parameter(real),
        torch.nn.Parameter(real, requires_grad=False),
        real.as_subclass(Marked),
    ]
    for original, received in zip(originals, round_trip(originals), strict=True):
        assert type(received) is type(original)
        assert received.data_ptr() == original.data_ptr()
        assert received.stride() == original.stride()
        assert received.requires_grad == original.requires_grad
        assert received.untyped_storage() is base.untyped_storage()
        assert torch.equal(received, original)


def test_non_leaf_is_refused_as_by_torch():
    with pytest.raises(RuntimeError, match="non-leaf"):
        ForkingPickler.dumps(shoal.empty(3).requires_grad_()[1:])


def test_ordinary_serialization_copies():
    tensor = shoal.share_(torch.arange(4))
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    copies = [torch.load(file), pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor)]
    tensor.zero_()
    assert [each.tolist() for each in copies] == [[0, 1, 2, 3]] * 3


def test_storage_resizes_until_it_is_sent():
    gc.collect()
    before = allocated_bytes()
    tensor = shoal.empty(1 << 16)
    tensor.untyped_storage().resize_(0)
    assert allocated_bytes() == before
    tensor.untyped_storage().resize_(4 << 16)
    assert allocated_bytes() == before + (4 << 16)
    tensor.fill_(3).resize_(1 << 17)
    assert shoal.is_shared(tensor) and tensor[: 1 << 16].eq(3).all()
    round_trip(tensor)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(1 << 18)


def test_freed_memory_is_cached_until_empty_cache():
    gc.collect()
    shoal.empty_cache()
    before = shoal.stats()["allocator"]
    addresses = {shoal.empty(1 << 20).data_ptr() for _ in range(2)}
    assert len(addresses) == 1
    after = shoal.stats()["allocator"]
    assert after["cached_bytes"] == before["cached_bytes"] + (4 << 20)
    assert after["cache_hits"] == before["cache_hits"] + 1
    shoal.empty_cache()
    assert shoal.stats()["allocator"]["cached_bytes"] == before["cached_bytes"]


def test_damaged_or_used_ticket_is_refused():
    rebuild, (sent, dtype, sizes, *rest) = ForkingPickler(io.BytesIO()).dispatch_table[
        torch.Tensor
    ](shoal.empty(4))
    ticket, *place = sent
    with pytest.raises(RuntimeError, match="damaged"):
        rebuild((ticket[:-1] + bytes([ticket[-1] ^ 1]), *place), dtype, sizes, *rest)
    with pytest.raises(RuntimeError, match="does not fit"):
        rebuild(sent, dtype, [5], *rest)
    with pytest.raises(RuntimeError, match="used already"):
        rebuild(sent, dtype, sizes, *rest)


IMPORT_ALONE = """
import os, pickle, sys, torch
from multiprocessing.reduction import ForkingPickler
def resources():
    return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]
before = resources()
import shoal
assert resources() == before and "shoal.multiprocessing" not in sys.modules
import shoal.multiprocessing
moved, sent = torch.ones(3).share_memory_(), torch.ones(3)
assert moved.is_shared() and not sent.is_shared()
assert b"shoal" not in bytes(ForkingPickler.dumps([moved, sent, torch.nn.Parameter(sent)]))
assert sent.is_shared() and not shoal.is_shared(sent) and not shoal.is_shared(moved)

# Nor may copies that are still queued spoil the exit.
with shoal.stream_guard(shoal.Stream()):
    for _ in range(20):
        shoal.copy_(torch.empty(1 << 20, dtype=torch.int8), sent[:1])
"""


def test_import_changes_nothing_for_other_tensors():
    result = subprocess.run([sys.executable, "-c", IMPORT_ALONE], capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")


FIRST_NEED = """
import multiprocessing, os, pickle, tempfile, torch, torch.distributed as dist
from multiprocessing.reduction import ForkingPickler

def hooks():
    registration = torch.nn.modules.module._global_module_registration_hooks
    return [dict(each) for each in (ForkingPickler._extra_reducers, vars(torch.UntypedStorage),
                                    registration)]

before = hooks()
import shoal

def allocate():
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    return backend.allocate_tensor(4, dtype=torch.float32, device=torch.device("cpu"))

def receive():
    pipe, child_pipe = multiprocessing.Pipe()
    if os.fork() == 0:
        pipe.close()
        child_pipe.send(shoal.empty(4))
        child_pipe.poll(None)
        os._exit(0)
    return pipe.recv()

def queue_a_copy():
    with shoal.stream_guard(shoal.Stream()):
        shoal.copy_(torch.empty(4), torch.ones(4))

def check(first_need):
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("shoal", store=shoal.FileStore(folder + "/s"), rank=0, world_size=1)
        dist.all_reduce(torch.ones(1 << 20), async_op=True).wait()
        assert not shoal.is_shared(torch.ones(1)) and shoal.stats() and hooks() == before
        tensor = first_need()
        assert all(now != then for now, then in zip(hooks(), before))
        if isinstance(tensor, torch.Tensor):
            address = tensor.data_ptr()
            received = pickle.loads(ForkingPickler.dumps(tensor.share_memory_()))
            assert shoal.is_shared(tensor) and received.data_ptr() == address

for first_need in (lambda: shoal.empty(4), lambda: shoal.share_(torch.ones(4)), allocate, receive,
                   lambda: shoal.shared_tensor(4), lambda: shoal.collate([1, 2]), queue_a_copy,
                   lambda: shoal.multiprocessing):
    child = multiprocessing.get_context("fork").Process(target=check, args=(first_need,))
    child.start()
    child.join()
    assert child.exitcode == 0
"""


def test_torch_is_patched_at_first_need_and_not_before():
    subprocess.run([sys.executable, "-c", FIRST_NEED], check=True, timeout=300)
