"""Pipes and queues whose pickling moves private tensors into Shoal's memory."""

import multiprocessing.connection
import multiprocessing.queues
import threading
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import TYPE_CHECKING, Any

import torch

from shoal._pickling import Reduction, move_if_private, moves, moving_threads
from shoal._streams import default_follows_current

if TYPE_CHECKING:
    _Queue = multiprocessing.queues.Queue[Any]
    _JoinableQueue = multiprocessing.queues.JoinableQueue[Any]
    _SimpleQueue = multiprocessing.queues.SimpleQueue[Any]
else:  # Older Pythons can't subscript them.
    _Queue = multiprocessing.queues.Queue
    _JoinableQueue = multiprocessing.queues.JoinableQueue
    _SimpleQueue = multiprocessing.queues.SimpleQueue


class Connection(multiprocessing.connection.Connection):
    """An end of a pipe that shares the tensors that it sends."""

    @classmethod
    def adopt(cls, connection: Any) -> "Connection":
        """Turns a standard connection into one of these."""
        connection.__class__ = cls
        assert isinstance(connection, cls)
        return connection

    def send(self, obj: Any) -> None:
        """Sends a picklable object."""
        with moves():
            super().send(obj)


def _reduce_connection(connection: Connection) -> Reduction:
    return _connection, (DupFd(connection.fileno()), connection.readable, connection.writable)


def _connection(descriptor: Any, readable: bool, writable: bool) -> Connection:
    return Connection(descriptor.detach(), readable, writable)


ForkingPickler.register(Connection, _reduce_connection)


class Queue(_Queue):
    """A queue that shares the tensors that are put on it."""

    _thread: threading.Thread

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        """Puts a picklable object on the queue."""
        # A feeder thread does the pickling, and must not move what the caller goes on to use.
        _move_contents(obj)
        super().put(obj, block, timeout)

    def _start_thread(self) -> None:
        super()._start_thread()  # type: ignore[misc]
        moving_threads.add(self._thread)


class JoinableQueue(Queue, _JoinableQueue):
    """A `Queue` with `task_done` and `join`."""


class SimpleQueue(_SimpleQueue):
    """A locked pipe that shares the tensors that are put on it."""

    _writer: Connection

    def __init__(self, *, ctx: Any) -> None:
        super().__init__(ctx=ctx)
        Connection.adopt(self._writer)  # A pool writes to it directly.

    def put(self, obj: Any) -> None:
        """Puts a picklable object on the queue."""
        with moves():
            super().put(obj)


_CONTAINERS = (tuple, list, dict)
_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})


def _move_contents(root: object) -> None:
    """Moves the tensors that can be found in tuples, lists and dictionaries."""
    pending = [root]
    seen = set()
    while pending:
        value = pending.pop()
        if isinstance(value, _CONTAINERS):
            items = value.values() if isinstance(value, dict) else value
            if id(value) not in seen and not _SCALARS.issuperset(map(type, items)):
                seen.add(id(value))
                pending.extend(items)
        elif isinstance(value, torch.Tensor):
            move_if_private(value)
            if value.is_cuda:
                default_follows_current(value.device)  # The feeder's stream is the default one.
