"""Shoal: a ``torch.distributed`` backend that moves tensors through shared memory.

Importing it registers the backend, for ``dist.init_process_group("shoal")``.
"""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING

# `python -m shoal status` comes here before `__main__`, and must not wait for torch to load. While
# Python looks for a module to run, the first argument is "-m", and only `orig_argv` has the name.
if sys.argv[:2] == ["-m", "status"] and sys.orig_argv[-len(sys.argv)] in ("shoal", "-mshoal"):
    sys.exit(importlib.import_module("_shoal_command").main("python -m shoal"))

from shoal import _backend, _flight_recorder
from shoal._collate import collate
from shoal._extension import _C
from shoal._group_tensors import call_once_and_share, shared_tensor
from shoal._stats import stats
from shoal._streams import Event, Stream, copy_, current_stream, record_stream, stream_guard
from shoal._tensors import empty, empty_cache, is_shared, share_

__all__ = [
    "Event",
    "FileStore",
    "GroupError",
    "Stream",
    "call_once_and_share",
    "collate",
    "copy_",
    "current_stream",
    "empty",
    "empty_cache",
    "is_shared",
    "record_stream",
    "share_",
    "shared_tensor",
    "stats",
    "stream_guard",
]
__version__: str = _C.version

FileStore = _C.FileStore
GroupError = _C.GroupError

_backend.register()
_flight_recorder.install()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        """Imports ``shoal.multiprocessing`` on first use, since it adds a fork handler."""
        if name == "multiprocessing":
            return importlib.import_module("shoal.multiprocessing")
        raise AttributeError(f"module 'shoal' has no attribute {name!r}")
