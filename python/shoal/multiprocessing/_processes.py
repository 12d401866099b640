"""Processes that share the tensors in their arguments, and can use torch after a fork."""

import ctypes
import multiprocessing
import multiprocessing.context
import os
import pickle
import types
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from shoal._extension import _C
from shoal._pickling import move_if_private, moves


class SharingProcess(BaseProcess):
    """What this module's processes add to the standard ones."""

    _start_method: Any

    # How long a process that has finished waits for its last tensors to be received. Enough for a
    # receiver that is already waiting, and little for a parent that joins first.
    _linger_seconds = 2.0

    def start(self) -> None:
        """Starts the child process."""
        if (self._start_method or multiprocessing.get_start_method()) == "fork":
            _TensorMover().dump(vars(self))
            super().start()
        else:
            with moves():
                super().start()

    def _bootstrap(self, *args: Any, **kwargs: Any) -> Any:
        if _pause_openmp is None and os.getpid() != _importing_pid:
            torch.set_num_threads(1)
        exit_code = super()._bootstrap(*args, **kwargs)  # type: ignore[misc]
        _C.await_receivers(self._linger_seconds)
        return exit_code


class Process(SharingProcess, multiprocessing.context.Process):
    """A process that starts by the default method."""


class ForkProcess(SharingProcess, multiprocessing.context.ForkProcess):
    """A process that starts by fork."""


class SpawnProcess(SharingProcess, multiprocessing.context.SpawnProcess):
    """A process that starts as a new interpreter."""


class ForkServerProcess(SharingProcess, multiprocessing.context.ForkServerProcess):
    """A process that a server forks."""


class _TensorMover(pickle.Pickler):
    """Moves the tensors that pickling would reach, and passes over what can't be pickled.

    So a fork, which pickles nothing, shares what the other start methods do.
    """

    def __init__(self) -> None:
        nowhere = types.SimpleNamespace(write=lambda data: None)
        super().__init__(nowhere, protocol=5, buffer_callback=lambda buffer: None)

    def dump(self, obj: Any) -> None:
        """Moves the tensors in `obj`."""
        try:
            super().dump(obj)
        except (RecursionError, pickle.PicklingError):
            pass  # A fork needs no pickling, so it must not fail for want of it.

    def reducer_override(self, obj: Any) -> Any:
        """Stands an empty object in for `obj`, with the parts of `obj` as its state."""
        if obj is object:
            return NotImplemented
        if isinstance(obj, torch.Tensor) and obj.layout == torch.sparse_coo:
            return object, (), [obj._indices(), obj._values()]
        if isinstance(obj, (torch.Tensor, torch.UntypedStorage)):
            move_if_private(obj)
            return object, ()
        try:
            reduced = obj.__reduce_ex__(5)  # A callable, arguments, state, and two iterators.
            return object, (), [reduced[1:3], *(list(items or ()) for items in reduced[3:5])]
        except Exception:
            return object, ()


# GNU OpenMP hangs in a child that expects its parent's worker threads. Ending them before a fork
# lets each side start new ones. Without that function, children keep to one thread.
_OMP_PAUSE_SOFT = 1
_pause_openmp = getattr(ctypes.PyDLL(torch._C.__file__), "omp_pause_resource_all", None)
_importing_pid = os.getpid()


def _before_fork() -> None:
    if _pause_openmp is not None:
        _pause_openmp(_OMP_PAUSE_SOFT)


os.register_at_fork(before=_before_fork)
