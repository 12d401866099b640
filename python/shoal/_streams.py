"""Queues of work that run beside the caller."""

import atexit
import contextlib
import threading
import weakref
from collections.abc import Iterator

import torch

from shoal._extension import _C
from shoal._tensors import (
    CPU,
    AnyTensor,
    Device,
    as_device,
    require_dense,
    require_tensor,
    start_cuda,
)


class Stream:
    """A queue of work that runs in order, on a thread of its own or on a GPU.

    It is non-blocking: it waits for no other stream, and none waits for it, unless told to. After
    a failure, every later wait for the stream raises. A forked child must make its own streams.

    Args:
        device: The CPU, which is the default, or a CUDA device, whose stream is one of torch's.
        priority: On a GPU, a lower one runs sooner.
    """

    def __init__(self, device: Device = None, priority: int = 0) -> None:
        place = as_device(device)
        if place == CPU:
            self._adopt(_C.Stream.host(), None)
        else:
            start_cuda()
            of_torch = torch.Stream(place, priority=priority)
            self._adopt(_C.Stream.of_torch(of_torch), of_torch)

    def _adopt(self, handle: _C.Stream, of_torch: torch.Stream | None) -> None:
        self._handle = handle
        self._torch = of_torch
        _streams[handle.id] = self

    @property
    def device(self) -> torch.device:
        """The device that the work runs on."""
        return CPU if self._torch is None else self._torch.device

    def query(self) -> bool:
        """Returns whether all the work queued so far has ended."""
        return self._handle.record().query()

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for the work queued so far. Raises `TimeoutError` after `timeout` seconds."""
        self._handle.record().synchronize(timeout)

    def record_event(self, event: "Event | None" = None) -> "Event":
        """Records `event`, or a new one, at the end of this stream, and returns it."""
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        """Holds later work back until `event` is complete. On the default stream, that waits."""
        if not isinstance(event, Event):
            raise TypeError(f"expected a shoal.Event, got {type(event).__name__}")
        self._handle.wait(event._handle)

    def wait_stream(self, stream: "Stream") -> None:
        """Holds later work back until the work that `stream` has now has ended."""
        self.wait_event(_require_stream(stream).record_event())

    def __eq__(self, other: object) -> bool:
        # Torch hands out the streams of a GPU from a pool, so two may be the same.
        return isinstance(other, Stream) and self._handle.id == other._handle.id

    def __hash__(self) -> int:
        return self._handle.id

    def __repr__(self) -> str:
        name = hex(self._handle.id) if self._handle.id else "default"
        return f"<shoal.Stream {name} on {self.device}>"


class Event:
    """A point in a stream, complete once the work before it has ended, or if never recorded.

    Where no stream is given, it is the current one of the device of the innermost `stream_guard`,
    or else of the CPU.
    """

    def __init__(self) -> None:
        self._handle = _C.Event()

    def record(self, stream: Stream | None = None) -> None:
        """Moves the event to the end of `stream`."""
        self._handle = _or_current(stream)._handle.record()

    def wait(self, stream: Stream | None = None) -> None:
        """Holds back the later work of `stream` until the event is complete."""
        _or_current(stream).wait_event(self)

    def query(self) -> bool:
        """Returns whether the event is complete."""
        return self._handle.query()

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits until the event is complete. Raises `TimeoutError` after `timeout` seconds."""
        self._handle.synchronize(timeout)


# One object for each queue, so that streams compare by identity.
_streams: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()


def current_stream(device: Device = None) -> Stream:
    """Returns this thread's current stream.

    On the CPU, outside any `stream_guard`, it is the default stream, whose work runs at once on the
    caller. On a GPU it is torch's current stream.
    """
    place = as_device(device)
    if place == CPU:
        of_torch, handle = None, _C.current_stream()
    else:
        start_cuda()
        of_torch = _C.current_torch_stream(place)
        handle = _C.Stream.of_torch(of_torch)
    stream = _streams.get(handle.id)
    if stream is None:
        stream = Stream.__new__(Stream)
        stream._adopt(handle, of_torch)
    return stream


def stream_guard(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which `stream` is this thread's current stream. None changes nothing.

    `copy_` runs on the current stream, and a collective starts after its earlier work. Torch's own
    CPU operations always run at once, and its CUDA operations on the stream.
    """
    return contextlib.nullcontext() if stream is None else _made_current(_require_stream(stream))


def record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    """Says that `stream` uses the tensor's memory.

    When the tensor is freed, no process reuses that memory until the work that the stream had by
    then has ended. It may have come from another process. Other memory is left alone, but that
    torch's allocator is told of a CUDA tensor and stream.
    """
    require_tensor(tensor)
    _C.record_stream(tensor, _require_stream(stream)._handle)
    if stream._torch is not None and tensor.is_cuda and _C.is_plain(tensor):
        tensor.record_stream(stream._torch)


def copy_(destination: AnyTensor, source: torch.Tensor) -> AnyTensor:
    """Copies between dense tensors on the current stream, and returns `destination`.

    If either is on a GPU, that is the stream of the GPU.
    It converts and broadcasts like `Tensor.copy_`, but autograd does not see it. Until the stream
    has passed it, either tensor may be dropped, but must not be changed or resized.
    """
    require_dense(destination)
    require_dense(source)
    expanded = source.detach().expand(destination.shape)
    if destination.is_cuda or source.is_cuda:
        destination.detach().copy_(expanded, non_blocking=True)
        for device in {tensor.device for tensor in (destination, source) if tensor.is_cuda}:
            record_stream(destination, current_stream(device))
            record_stream(source, current_stream(device))
    elif _C.current_stream().id == 0:
        destination.detach().copy_(expanded)
    else:
        _C.enqueue_copy(destination, expanded)
    return destination


def default_follows_current(device: torch.device) -> None:
    """Holds a GPU's default stream back until its current one has done the work that it has."""
    _C.Stream.cuda_default(device.index).wait(current_stream(device)._handle.record())


class _Innermost(threading.local):
    device = CPU


_innermost = _Innermost()


@contextlib.contextmanager
def _made_current(stream: Stream) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if stream._torch is None:
            undo.callback(_C.exchange_current_stream, _C.exchange_current_stream(stream._handle))
        else:
            undo.callback(_C.exchange_torch_stream, _C.exchange_torch_stream(stream._torch))
        undo.callback(setattr, _innermost, "device", _innermost.device)
        _innermost.device = stream.device
        yield


def _or_current(stream: Stream | None) -> Stream:
    return current_stream(_innermost.device) if stream is None else _require_stream(stream)


def _require_stream(stream: object) -> Stream:
    if not isinstance(stream, Stream):
        kind = type(stream)
        raise TypeError(f"expected a shoal.Stream, got {kind.__module__}.{kind.__qualname__}")
    return stream


_default_stream = current_stream()  # Held, so that every thread finds the same object.

# A copy must not be running while torch's libraries are torn down.
atexit.register(_C.finish_copies)
