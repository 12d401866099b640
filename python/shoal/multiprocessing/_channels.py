"""Pipes and queues whose pickling moves private tensors into Shoal's memory."""

import multiprocessing.connection
import multiprocessing.queues
import threading
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import TYPE_CHECKING, Any

import torch

from shoal._keeper import PipeEnd, name_pipe_end, note_pipe_end_sent
from shoal._pickling import Reduction, move_if_private, moves, moving_threads
from shoal._streams import default_follows_current
from shoal.multiprocessing._arguments import SCALARS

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

    # This end, and the one that reads what it sends. None for a manager's connections.
    _name: PipeEnd | None = None
    _peer: PipeEnd | None = None

    @classmethod
    def adopt(cls, connection: Any) -> "Connection":
        """Turns a standard connection into one of these."""
        connection.__class__ = cls
        assert isinstance(connection, cls)
        return connection

    @classmethod
    def adopt_pipe(cls, one: Any, other: Any) -> tuple["Connection", "Connection"]:
        """Turns both ends of a new pipe into these."""
        first, second = cls.adopt(one), cls.adopt(other)
        first._name = second._peer = name_pipe_end(first)
        second._name = first._peer = name_pipe_end(second)
        return first, second

    def send(self, obj: Any) -> None:
        """Sends a picklable object."""
        with moves(self._peer):
            super().send(obj)


def _reduce_connection(connection: Connection) -> Reduction:
    if connection._name is not None and get_spawning_popen() is None:
        note_pipe_end_sent(connection._name)
    modes = connection.readable, connection.writable
    return _connection, (DupFd(connection.fileno()), modes, connection._name, connection._peer)


def _connection(
    descriptor: Any, modes: tuple[bool, bool], name: PipeEnd | None, peer: PipeEnd | None
) -> Connection:
    connection = Connection(descriptor.detach(), *modes)
    connection._name, connection._peer = name, peer
    return connection


ForkingPickler.register(Connection, _reduce_connection)


class Queue(_Queue):
    """A queue that shares the tensors that are put on it."""

    _reader: Connection
    _writer: Connection
    _thread: threading.Thread

    def __init__(self, maxsize: int = 0, *, ctx: Any) -> None:
        super().__init__(maxsize, ctx=ctx)
        Connection.adopt_pipe(self._reader, self._writer)

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        """Puts a picklable object on the queue."""
        # A feeder thread does the pickling, and must not move what the caller goes on to use.
        _move_contents(obj)
        super().put(obj, block, timeout)

    def _start_thread(self) -> None:
        super()._start_thread()  # type: ignore[misc]
        moving_threads[self._thread] = self._writer._peer


class JoinableQueue(Queue, _JoinableQueue):
    """A `Queue` with `task_done` and `join`."""


class SimpleQueue(_SimpleQueue):
    """A locked pipe that shares the tensors that are put on it."""

    _reader: Connection
    _writer: Connection

    def __init__(self, *, ctx: Any) -> None:
        super().__init__(ctx=ctx)
        Connection.adopt_pipe(self._reader, self._writer)  # A pool uses them directly.

    def put(self, obj: Any) -> None:
        """Puts a picklable object on the queue."""
        with moves(self._writer._peer):
            super().put(obj)


_CONTAINERS = (tuple, list, dict)


def _move_contents(root: object) -> None:
    """Moves the tensors that can be found in tuples, lists and dictionaries."""
    pending = [root]
    seen = set()
    while pending:
        value = pending.pop()
        if isinstance(value, _CONTAINERS):
            items = value.values() if isinstance(value, dict) else value
            if id(value) not in seen and not SCALARS.issuperset(map(type, items)):
                seen.add(id(value))
                pending.extend(items)
        elif isinstance(value, torch.Tensor):
            move_if_private(value)
            if value.is_cuda:
                default_follows_current(value.device)  # The feeder's stream is the default one.
