"""Keeps Shoal's tensors where they are when torch would move them to its own shared memory.

`install` wraps torch's reducers for `multiprocessing`, and two methods of its storages.
The wrappers pass every other tensor on to torch, unless the thread is one that `moves` them.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.multiprocessing  # Registers its reducers.

from shoal._extension import _C
from shoal._tensors import share_storage

Reduction = tuple[Callable[..., object], tuple[Any, ...]]

# The threads whose pickling moves private tensors into Shoal's memory.
moving_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

_registered: dict[type, Callable[[Any], Reduction]] = vars(ForkingPickler)["_extra_reducers"]
_torch_reduce_tensor = _registered[torch.Tensor]
_torch_reduce_storage = _registered[torch.UntypedStorage]
_torch_share_memory: Callable[..., Any] = torch.UntypedStorage.share_memory_
_torch_is_shared: Callable[..., bool] = torch.UntypedStorage.is_shared


class _Message(threading.local):
    """The tickets in what this thread is sending under `moves`."""

    tickets: list[Any] | None = None

    def note(self, sent: object) -> None:
        if self.tickets is not None:
            self.tickets.append(sent)


_message = _Message()


@contextlib.contextmanager
def moves() -> Iterator[None]:
    """Makes this thread one of the `moving_threads` while it sends one message.

    If that fails, the message's tickets are cancelled: they would pin their memory for good, and
    this process would wait at its end for a receiver that never comes.
    """
    thread = threading.current_thread()
    nested = thread in moving_threads
    moving_threads.add(thread)
    tickets: list[Any] = []
    outer, _message.tickets = _message.tickets, tickets
    try:
        yield
    except Exception:
        for sent in tickets:
            with contextlib.suppress(RuntimeError):  # It got through after all.
                _C.receive_storage(sent)
        raise
    finally:
        _message.tickets = outer
        if not nested:
            moving_threads.discard(thread)


def move_if_private(value: torch.Tensor | torch.UntypedStorage) -> None:
    """Shares a dense CPU tensor or a CPU storage, unless torch has: others may be using that."""
    if isinstance(value, torch.Tensor):
        if _C.is_shared(value) or not _C.is_plain(value):
            return
        value = value.untyped_storage()
    if value.device.type == "cpu" and not _torch_is_shared(value):
        share_storage(value)


def _reduce_tensor(tensor: torch.Tensor) -> Reduction:
    if not _C.is_shared(tensor) and threading.current_thread() in moving_threads:
        move_if_private(tensor)
    # What is out of the ordinary takes torch's slower way, which ends in _reduce_storage.
    # Torch can't send device memory that is not its own.
    sent = None if tensor._backward_hooks and not tensor.is_cuda else _C.send_tensor(tensor)
    if sent is None:
        return _torch_reduce_tensor(tensor)
    _message.note(sent[0])
    return (_tensor if type(tensor) is torch.Tensor else _parameter), sent


def _reduce_storage(storage: torch.UntypedStorage) -> Reduction:
    if threading.current_thread() in moving_threads:
        move_if_private(storage)
    if not _C.is_shared_storage(storage):
        _C.finish_copies_of(storage)  # Torch's move frees the memory that they use.
        return _torch_reduce_storage(storage)
    sent = _C.send_storage(storage)
    _message.note(sent)
    return _storage, (sent,)


def _tensor(*sent: Any) -> torch.Tensor:
    return _C.receive_tensor(*sent)


def _parameter(*sent: Any) -> torch.nn.Parameter:
    tensor = _C.receive_tensor(*sent)
    return torch.nn.Parameter(tensor, requires_grad=tensor.requires_grad)


def _storage(sent: Any) -> torch.UntypedStorage:
    return _C.receive_storage(sent)


@functools.wraps(_torch_share_memory)
def _share_memory(self: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
    if _C.is_shared_storage(self):
        return self
    _C.finish_copies_of(self)
    return _torch_share_memory(self, *args, **kwargs)


@functools.wraps(_torch_is_shared)
def _is_shared(self: torch.UntypedStorage) -> bool:
    return _C.is_shared_storage(self) or _torch_is_shared(self)


def install() -> None:
    """Puts the wrappers in place."""
    ForkingPickler.register(torch.Tensor, _reduce_tensor)
    ForkingPickler.register(torch.nn.Parameter, _reduce_tensor)
    ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
    torch.UntypedStorage.share_memory_ = _share_memory  # type: ignore[method-assign]
    torch.UntypedStorage.is_shared = _is_shared  # type: ignore[assignment, method-assign]
