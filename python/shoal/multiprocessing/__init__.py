"""A drop-in for `multiprocessing` that shares CPU tensors instead of copying them.

A tensor that goes through one of this module's queues, pipes, pools or managers, or into the
arguments of one of its processes, is moved into Shoal's shared memory as by `shoal.share_`, and
both sides then see the same values. A process's argument that maps a file, or is shared already,
stays where it is. The start method is the standard module's, and that module's own queues and
pipes behave as before.
"""

import importlib.util
import multiprocessing as _standard
from typing import Any

from shoal import _pickling
from shoal.multiprocessing._contexts import DefaultContext
from shoal.multiprocessing._processes import Process

_pickling.install()

_default = DefaultContext()

JoinableQueue = _default.JoinableQueue
Manager = _default.Manager
Pipe = _default.Pipe
Pool = _default.Pool
Queue = _default.Queue
SimpleQueue = _default.SimpleQueue
get_context = _default.get_context
set_forkserver_preload = _default.set_forkserver_preload

__all__ = ["Process"]
__all__ += [name for name in _standard.__all__ if name != "Process"]


def __getattr__(name: str) -> Any:
    """Everything else, submodules too, is the standard module's."""
    if name in _standard.__all__:
        return getattr(_standard, name)
    if not name.startswith("_") and importlib.util.find_spec(f"multiprocessing.{name}"):
        return importlib.import_module(f"multiprocessing.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
