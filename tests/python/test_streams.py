"""Streams, events, and the copy that runs on them."""

import gc
import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import shoal


def keep_busy(stream, copies=40):
    """Queues some tens of milliseconds of work. No test depends on how long it takes."""
    scratch = torch.empty(1 << 22)
    with shoal.stream_guard(stream):
        for _ in range(copies):
            shoal.copy_(scratch, torch.ones(()))


def test_guards_nest_and_restore():
    default, outer, inner = shoal.current_stream("cpu"), shoal.Stream("cpu"), shoal.Stream()
    with shoal.stream_guard(outer):
        with pytest.raises(KeyError), shoal.stream_guard(inner):
            with shoal.stream_guard(None):
                assert shoal.current_stream() is inner
            raise KeyError
        assert shoal.current_stream() is outer
        seen = []
        thread = threading.Thread(target=lambda: seen.append(shoal.current_stream()))
        thread.start()
        thread.join()
        assert seen == [default]
    assert shoal.current_stream() is default


def test_wrong_arguments_raise():
    for wrong in ("cpu", 0, torch.cpu.Stream()):
        with pytest.raises(TypeError, match="shoal.Stream"):
            shoal.stream_guard(wrong)
        with pytest.raises(TypeError, match="shoal.Stream"):
            shoal.record_stream(torch.ones(1), wrong)
    with pytest.raises(ValueError, match="CPU or CUDA"):
        shoal.Stream("meta")
    with shoal.stream_guard(shoal.Stream()):
        with pytest.raises(RuntimeError, match="size"):
            shoal.copy_(torch.empty(3), torch.ones(4))
        with pytest.raises(RuntimeError, match="single memory location"):
            shoal.copy_(torch.empty(1).expand(3), torch.ones(3))


@pytest.mark.parametrize("stream", [None, "new"])
def test_copy_converts_broadcasts_and_respects_views(stream):
    source = (torch.arange(3) * (1 + 1j)).conj()
    ours, expected = (torch.zeros(4, 6, dtype=torch.complex128) for _ in range(2))
    expected[1:, ::2].copy_(source)
    with shoal.stream_guard(stream and shoal.Stream()):
        shoal.copy_(ours[1:, ::2], source)
        shoal.copy_(torch.empty(0), torch.empty(0))
        shoal.current_stream().synchronize()
    assert torch.equal(ours, expected)


def test_copy_overlaps_with_the_caller():
    stream = shoal.Stream()
    for _ in range(100):
        keep_busy(stream)
        try:
            stream.synchronize(timeout=0)
        except TimeoutError:
            break
    else:
        pytest.fail("the stream was never behind its caller")
    stream.synchronize()
    assert stream.query()


def test_events_order_streams():
    first, second, event = shoal.Stream(), shoal.Stream(), shoal.Event()
    assert event.query()
    middle, end = torch.zeros(5), torch.zeros(5)
    keep_busy(first)
    with shoal.stream_guard(first):
        shoal.copy_(middle, torch.arange(5.0))
        event.record()
    with shoal.stream_guard(second):
        event.wait()
        shoal.copy_(end, middle)
    shoal.current_stream().wait_stream(second)
    assert event.query() and end.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("empty", [torch.empty, shoal.empty])
def test_source_may_be_dropped_or_moved_while_its_copy_is_queued(empty):
    stream, results = shoal.Stream(), torch.zeros(8, 1000)
    keep_busy(stream)
    with shoal.stream_guard(stream):
        for row in range(7):
            shoal.copy_(results[row], empty(1000).fill_(row))
        shoal.copy_(results[7], torch.tensor(7))
    shoal.share_(results)
    stream.synchronize()
    assert torch.equal(results, torch.arange(8.0)[:, None].expand(8, 1000))


@pytest.mark.parametrize(
    "move", [torch.Tensor.share_memory_, lambda tensor: pickle.loads(ForkingPickler.dumps(tensor))]
)
def test_torch_moves_a_tensor_only_after_its_queued_copy(move):
    stream, destination = shoal.Stream(), torch.zeros(1000)
    keep_busy(stream)
    with shoal.stream_guard(stream):
        shoal.copy_(destination, torch.ones(()))
    move(destination)
    stream.synchronize()
    assert destination.is_shared() and destination.eq(1).all()


def test_recorded_memory_is_reused_only_after_the_stream():
    gc.collect()
    shoal.empty_cache()
    stream, tensor = shoal.Stream(), shoal.empty(1 << 18)
    address = tensor.data_ptr()
    keep_busy(stream)
    shoal.record_stream(tensor[5:], stream)
    del tensor
    other = shoal.empty(1 << 18)
    assert other.data_ptr() != address or stream.query()
    stream.synchronize()
    assert address in (other.data_ptr(), shoal.empty(1 << 18).data_ptr())


def test_recording_an_empty_or_foreign_tensor_does_nothing():
    stream, before = shoal.Stream(), shoal.stats()["allocator"]["allocations"]
    for tensor in (
        shoal.empty(0),
        torch.empty(0),
        torch.ones(3),
        torch.ones(3).share_memory_(),
        torch.eye(2).to_sparse(),
        torch.empty(2, device="meta"),
    ):
        shoal.record_stream(tensor, stream)
    assert shoal.stats()["allocator"]["allocations"] == before
