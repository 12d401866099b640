"""The standard contexts, handing out Shoal's processes, pipes, queues, pools and managers."""

import multiprocessing
import multiprocessing.context
import multiprocessing.managers
import multiprocessing.pool
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from shoal.multiprocessing import _channels, _managers, _pools, _processes


class Context(multiprocessing.context.BaseContext):
    """Has the interface of the `multiprocessing` module, for one start method."""

    Process: ClassVar[type[_processes.SharingProcess]]

    def get_context(self, method: str | None = None) -> "Context":  # type: ignore[override]
        """Returns the context for "spawn", "fork" or "forkserver"; by default, this one."""
        if method is None:
            return self
        return _CONTEXTS[multiprocessing.get_context(method).get_start_method()]

    def Pipe(self, duplex: bool = True) -> tuple[_channels.Connection, _channels.Connection]:
        """Returns the two ends of a pipe."""
        return _channels.Connection.adopt_pipe(*super().Pipe(duplex))

    def Manager(self) -> multiprocessing.managers.SyncManager:
        """Starts a manager, whose proxies share the tensors that pass through them."""
        return _managers.start_manager(self.get_context())

    def Queue(self, maxsize: int = 0) -> _channels.Queue:
        """Returns a queue."""
        return _channels.Queue(maxsize, ctx=self.get_context())

    def JoinableQueue(self, maxsize: int = 0) -> _channels.JoinableQueue:
        """Returns a queue with `task_done` and `join`."""
        return _channels.JoinableQueue(maxsize, ctx=self.get_context())

    def SimpleQueue(self) -> _channels.SimpleQueue:
        """Returns a queue that has no feeder thread."""
        return _channels.SimpleQueue(ctx=self.get_context())

    def Pool(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
    ) -> multiprocessing.pool.Pool:
        """Returns a pool of worker processes."""
        return _pools.Pool(processes, initializer, initargs, maxtasksperchild, self.get_context())

    def set_forkserver_preload(self, module_names: list[str]) -> None:
        """Sets the modules that the fork server imports."""
        # They may use OpenMP, which the server must then end before it forks.
        super().set_forkserver_preload([*module_names, _processes.__name__])


class _ForkContext(Context, multiprocessing.context.ForkContext):
    Process = _processes.ForkProcess


class _SpawnContext(Context, multiprocessing.context.SpawnContext):
    Process = _processes.SpawnProcess


class _ForkServerContext(Context, multiprocessing.context.ForkServerContext):
    Process = _processes.ForkServerProcess


_CONTEXTS: dict[str, Context] = {
    "fork": _ForkContext(),
    "spawn": _SpawnContext(),
    "forkserver": _ForkServerContext(),
}


class DefaultContext(Context):
    """Follows the standard module's start method."""

    def get_context(self, method: str | None = None) -> Context:  # type: ignore[override]
        """Returns the context for "spawn", "fork" or "forkserver", or for the default method."""
        return super().get_context(multiprocessing.get_start_method() if method is None else method)
