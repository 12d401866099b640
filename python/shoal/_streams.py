"""Queues of work that run beside the caller."""

import atexit
import contextlib
import weakref
from collections.abc import Iterator

import torch

from shoal._extension import _C
from shoal._tensors import AnyTensor, Device, require_cpu, require_dense_cpu, require_tensor


class Stream:
    """A queue of work that runs in order on a thread of its own.

    It is non-blocking: it waits for no other stream, and none waits for it, unless told to. After
    a failure, every later wait for the stream raises. A forked child must make its own streams.

    Args:
        device: Only the CPU, which is the default.
    """

    def __init__(self, device: Device = None) -> None:
        require_cpu(device)
        self._adopt(_C.Stream.host())

    def _adopt(self, handle: _C.Stream) -> None:
        self._handle = handle
        _streams[handle.id] = self

    @property
    def device(self) -> torch.device:
        """The device that the work runs on."""
        return torch.device("cpu")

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

    def __repr__(self) -> str:
        return f"<shoal.Stream {hex(self._handle.id) if self._handle.id else 'default'} on cpu>"


class Event:
    """A point in a stream, complete once the work before it has ended, or if never recorded."""

    def __init__(self) -> None:
        self._handle = _C.Event()

    def record(self, stream: Stream | None = None) -> None:
        """Moves the event to the end of `stream`, by default the current one."""
        self._handle = _or_current(stream)._handle.record()

    def wait(self, stream: Stream | None = None) -> None:
        """Holds back the later work of `stream`, by default the current one, until complete."""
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

    Outside any `stream_guard` it is the default stream, whose work runs at once on the caller.
    """
    require_cpu(device)
    handle = _C.current_stream()
    stream = _streams.get(handle.id)
    if stream is None:
        stream = Stream.__new__(Stream)
        stream._adopt(handle)
    return stream


def stream_guard(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which `stream` is this thread's current stream. None changes nothing.

    `copy_` runs on the current stream, and a collective starts after its earlier work. Torch's own
    CPU operations always run at once.
    """
    return contextlib.nullcontext() if stream is None else _made_current(_require_stream(stream))


def record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    """Says that `stream` uses the tensor's memory.

    When the tensor is freed, no process reuses that memory until the work that the stream had by
    then has ended. It may have come from another process. Does nothing for memory not Shoal's.
    """
    require_tensor(tensor)
    _C.record_stream(tensor, _require_stream(stream)._handle)


def copy_(destination: AnyTensor, source: torch.Tensor) -> AnyTensor:
    """Copies between dense CPU tensors on the current stream, and returns `destination`.

    It converts and broadcasts like `Tensor.copy_`, but autograd does not see it. Until the stream
    has passed it, either tensor may be dropped, but must not be changed or resized.
    """
    require_dense_cpu(destination)
    require_dense_cpu(source)
    expanded = source.detach().expand(destination.shape)
    if _C.current_stream().id == 0:
        destination.detach().copy_(expanded)
    else:
        _C.enqueue_copy(destination, expanded)
    return destination


@contextlib.contextmanager
def _made_current(stream: Stream) -> Iterator[None]:
    previous = _C.exchange_current_stream(stream._handle)
    try:
        yield
    finally:
        _C.exchange_current_stream(previous)


def _or_current(stream: Stream | None) -> Stream:
    return current_stream() if stream is None else _require_stream(stream)


def _require_stream(stream: object) -> Stream:
    if not isinstance(stream, Stream):
        kind = type(stream)
        raise TypeError(f"expected a shoal.Stream, got {kind.__module__}.{kind.__qualname__}")
    return stream


_default_stream = current_stream()  # Held, so that every thread finds the same object.

# A copy must not be running while torch's libraries are torn down.
atexit.register(_C.finish_copies)
