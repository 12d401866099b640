"""Pools that turn a shortage into an error.

A task or a result that can't be received fails its job, and so does a worker that can't be
started. The standard pool loses the worker or the thread that met the error, and waits for good.
"""

import io
import multiprocessing.pool
import struct
from multiprocessing.reduction import ForkingPickler
from typing import Any

from shoal._pickling import moves
from shoal.multiprocessing import _processes
from shoal.multiprocessing._channels import SimpleQueue

# A job's number and an index in it. They follow the pickle, where plain unpickling ignores them.
_LABEL = struct.Struct("qq")


class _LabelledQueue(SimpleQueue):
    """Carries None, and tuples that begin with a job and an index."""

    _rlock: Any
    _wlock: Any

    def put(self, obj: Any) -> None:
        with moves(self._writer._peer):
            message = _labelled(obj)
            with self._wlock:
                self._writer.send_bytes(message)

    def put_unlocked(self, obj: Any) -> None:
        with moves(self._writer._peer):
            self._writer.send_bytes(_labelled(obj))

    def get(self) -> Any:
        with self._rlock:
            message = self._reader.recv_bytes()
        return self._load(message)

    def get_unlocked(self) -> Any:
        return self._load(self._reader.recv_bytes())

    def _load(self, message: bytes) -> Any:
        try:
            return ForkingPickler.loads(message)
        except Exception as error:
            return *_label_of(message), *self._failure(error)

    def _failure(self, error: Exception) -> tuple[Any, ...]:
        return ((False, error),)


class _TaskQueue(_LabelledQueue):
    pool_is_running = False

    def fail_next(self, results: _LabelledQueue, error: Exception) -> None:
        """Answers a task with `error`, if one is waiting and no worker is reading."""
        if self._rlock.acquire(False):
            try:
                message = self._reader.recv_bytes() if self._reader.poll() else None
            finally:
                self._rlock.release()
            if message is not None:
                results.put((*_label_of(message), (False, error)))

    def _failure(self, error: Exception) -> tuple[Any, ...]:
        return _raise, (error,), {}


def _labelled(obj: Any) -> memoryview:
    message = io.BytesIO()
    ForkingPickler(message).dump(obj)
    if obj is not None:
        message.write(_LABEL.pack(*obj[:2]))
    return message.getbuffer()


def _raise(error: Exception) -> None:
    raise error


def _label_of(message: bytes) -> tuple[int, ...]:
    return _LABEL.unpack(message[-_LABEL.size :])


class _Worker(_processes.SharingProcess):
    """A process that, if it can't start, fails a task and has the pool try again for the next."""

    _args: tuple[Any, ...]
    _failed = False

    def start(self) -> None:
        tasks, results, _, _, most_tasks, *_ = self._args
        if most_tasks is not None:  # It may end with results unread, and a pool reads them all.
            self._linger_seconds = 300.0
        # A task that comes later gets an attempt of its own, as a shortage may be over by then.
        task_was_waiting = not tasks.empty()
        try:
            super().start()
        except OSError as error:
            if not tasks.pool_is_running:
                raise
            self._failed = True
            self._sentinel = tasks._reader.fileno()
            if task_was_waiting:
                tasks.fail_next(results, error)

    @property
    def sentinel(self) -> int:
        return self._sentinel if self._failed else super().sentinel

    @property
    def exitcode(self) -> int | None:
        return 1 if self._failed else super().exitcode

    def join(self, timeout: float | None = None) -> None:
        if not self._failed:
            super().join(timeout)


class ForkProcess(_Worker, _processes.ForkProcess):
    """The pool names a worker after its class."""


class SpawnProcess(_Worker, _processes.SpawnProcess):
    """The same, for spawn."""


class ForkServerProcess(_Worker, _processes.ForkServerProcess):
    """The same, for forkserver."""


_WORKERS = {"fork": ForkProcess, "spawn": SpawnProcess, "forkserver": ForkServerProcess}


class Pool(multiprocessing.pool.Pool):
    """A pool of worker processes that shares the tensors in its tasks and results."""

    _ctx: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._inqueue.pool_is_running = True

    @staticmethod
    def Process(ctx: Any, *args: Any, **kwds: Any) -> Any:
        """Returns a worker, which is yet to be started."""
        return _WORKERS[ctx.get_start_method()](*args, **kwds)

    def _setup_queues(self) -> None:
        self._inqueue = _TaskQueue(ctx=self._ctx)
        self._outqueue = _LabelledQueue(ctx=self._ctx)
        self._quick_put = self._inqueue.put_unlocked
        self._quick_get = self._outqueue.get_unlocked
