"""Keeps Shoal's tensors where they are when torch would move them to its own shared memory.

`install` wraps torch's reducers for `multiprocessing`, and two methods of its storages. The
extension calls it when the process first needs it, so a program that shares nothing has none of
this. The wrappers pass every other tensor on to torch, unless the thread is one that `moves` them.
"""

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.multiprocessing  # Registers its reducers.

from shoal import _ddp_check, _keeper
from shoal._extension import _C
from shoal._keeper import PipeEnd
from shoal._mappings import Mapping, anchor, is_anchored, mapping_at, reduce_anchored
from shoal._tensors import share_storage

Reduction = tuple[Callable[..., object], tuple[Any, ...]]

# The threads whose pickling moves private tensors into Shoal's memory, and where they send them.
moving_threads: weakref.WeakKeyDictionary[threading.Thread, PipeEnd | None]
moving_threads = weakref.WeakKeyDictionary()

# What each wrapper has replaced: torch's function, or another library's wrapper of it.
_wrapped: dict[object, Callable[..., Any]] = {}


class _Message(threading.local):
    """The tickets in what this thread is sending under `moves`."""

    tickets: list[Any] | None = None
    anchored: list[torch.UntypedStorage] | None = None  # Set under `passing_arguments`.

    def note(self, sent: object) -> None:
        if self.tickets is not None:
            self.tickets.append(sent)


_message = _Message()


@contextlib.contextmanager
def moves(destination: PipeEnd | None = None) -> Iterator[None]:
    """Makes this thread one of the `moving_threads` while it sends one message.

    If that fails, the message's tickets are cancelled: they would pin their memory for good.
    """
    thread = threading.current_thread()
    nested = thread in moving_threads
    if not nested:
        moving_threads[thread] = destination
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
            del moving_threads[thread]


@contextlib.contextmanager
def passing_arguments() -> Iterator[list[torch.UntypedStorage]]:
    """Has this thread anchor the storages in shared mappings, and not move them. Lists them."""
    anchored: list[torch.UntypedStorage] = []
    outer, _message.anchored = _message.anchored, anchored
    try:
        yield anchored
    finally:
        _message.anchored = outer


def move_if_private(value: torch.Tensor | torch.UntypedStorage, *, forking: bool = False) -> None:
    """Shares a dense CPU tensor or a CPU storage, unless it is in torch's memory or anchored.

    A private mapping of a file stays too if the process is `forking`, as that needs no copy.
    """
    if isinstance(value, torch.Tensor):
        if _C.is_shared(value) or not _C.is_plain(value):
            return
        value = value.untyped_storage()
    if value.device.type != "cpu" or _C.is_shared_storage(value) or _in_torchs_memory(value):
        return
    if not is_anchored(value):
        mapping = None if _message.anchored is None else _mapping_of(value)
        if mapping is None or not mapping.shared:
            if mapping is None or not forking:
                share_storage(value)
            return
        anchor(value, mapping)
    if _message.anchored is not None:
        _message.anchored.append(value)


def _in_torchs_memory(storage: torch.UntypedStorage) -> bool:
    """Torch calls a storage of `torch.from_file` shared too, but has no descriptor to send."""
    if is_anchored(storage) or not storage.is_shared():
        return False
    try:
        return bool(storage._get_shared_fd() >= 0)  # type: ignore[attr-defined, unused-ignore]
    except RuntimeError:  # It is shared by name.
        return True


def _mapping_of(storage: torch.UntypedStorage) -> Mapping | None:
    # Torch can resize the memory that it has allocated, so most storages need no search.
    if storage.resizable() or storage.device.type != "cpu" or storage.nbytes() == 0:
        return None
    return mapping_at(storage.data_ptr())


def _reduce_tensor(tensor: torch.Tensor) -> Reduction:
    if not _C.is_shared(tensor) and threading.current_thread() in moving_threads:
        move_if_private(tensor)
    # What is out of the ordinary takes torch's slower way, which ends in _reduce_storage.
    # Torch can't send device memory that is not its own.
    sent = None if tensor._backward_hooks and not tensor.is_cuda else _C.send_tensor(tensor)
    if sent is None:
        reduction: Reduction = _wrapped[type(tensor)](tensor)
        return reduction
    return _with_ticket(_tensor if type(tensor) is torch.Tensor else _parameter, *sent)


def _reduce_storage(storage: torch.UntypedStorage) -> Reduction:
    thread = threading.current_thread()
    if thread in moving_threads:
        move_if_private(storage)
    if _C.is_shared_storage(storage):
        return _with_ticket(_storage, _C.send_storage(storage))
    send_descriptor = functools.partial(
        _keeper.send_descriptor, destination=moving_threads.get(thread)
    )
    if is_anchored(storage):
        return reduce_anchored(storage, send_descriptor) or _reduce_copy(storage)
    if thread in moving_threads and (reduction := _reduce_torchs(storage, send_descriptor)):
        return reduction
    _C.finish_copies_of(storage)  # Torch's move frees the memory that they use.
    by_torch: Reduction = _wrapped[torch.UntypedStorage](storage)
    return by_torch


def _reduce_torchs(
    storage: torch.UntypedStorage, send_descriptor: Callable[[int], object]
) -> Reduction | None:
    """Sends a storage in torch's shared memory so that it outlasts this process."""
    if _keeper.has_keeper() and storage.device.type == "cpu" and storage.nbytes() > 0:
        untyped: Any = torch.multiprocessing
        if untyped.get_sharing_strategy() == "file_descriptor":
            reductions = untyped.reductions
            descriptor, size = storage._share_fd_cpu_()
            reductions.shared_cache[reductions.fd_id(descriptor)] = reductions.StorageWeakRef(
                storage
            )
            return reductions.rebuild_storage_fd, (type(storage), send_descriptor(descriptor), size)
    return None


def _reduce_copy(storage: torch.UntypedStorage) -> Reduction:
    warnings.warn(
        "a tensor lies in shared memory that can't be passed on, so its receiver gets a copy. "
        "To share it, make it with shoal.empty, or move it with shoal.share_",
        stacklevel=1,
    )
    copy = _C.empty_shared((storage.nbytes(),), torch.uint8, storage.device, False)
    return _reduce_storage(copy.untyped_storage().copy_(storage))


def _with_ticket(rebuild: Callable[..., object], sent: Any, *rest: Any) -> Reduction:
    _message.note(sent)
    keepers = _keeper.track(sent, moving_threads.get(threading.current_thread()))
    if keepers:
        return _keeper.receive, (keepers, rebuild, sent, *rest)
    return rebuild, (sent, *rest)


def _tensor(*sent: Any) -> torch.Tensor:
    return _C.receive_tensor(*sent)


def _parameter(*sent: Any) -> torch.nn.Parameter:
    tensor = _C.receive_tensor(*sent)
    return torch.nn.Parameter(tensor, requires_grad=tensor.requires_grad)


def _storage(sent: Any) -> torch.UntypedStorage:
    return _C.receive_storage(sent)


@functools.wraps(torch.UntypedStorage.share_memory_)
def _share_memory(self: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
    if _C.is_shared_storage(self) or is_anchored(self):
        return self
    _C.finish_copies_of(self)
    return _wrapped["share_memory_"](self, *args, **kwargs)


@functools.wraps(torch.UntypedStorage.is_shared)
def _is_shared(self: torch.UntypedStorage) -> bool:
    return _C.is_shared_storage(self) or is_anchored(self) or _wrapped["is_shared"](self)


_installed = False


def install() -> None:
    """Puts the wrappers in place, once. Threads may race here, and then all do the same."""
    global _installed
    if _installed:
        return
    reducers = vars(ForkingPickler)["_extra_reducers"]
    for kind, reducer in (
        (torch.Tensor, _reduce_tensor),
        (torch.nn.Parameter, _reduce_tensor),
        (torch.UntypedStorage, _reduce_storage),
    ):
        _wrapped.setdefault(kind, reducers[kind])
        ForkingPickler.register(kind, reducer)
    for name, method in (("share_memory_", _share_memory), ("is_shared", _is_shared)):
        _wrapped.setdefault(name, getattr(torch.UntypedStorage, name))
        setattr(torch.UntypedStorage, name, method)
    _ddp_check.install()
    _installed = True
