"""Has a child of ``multiprocessing`` leave its groups when it returns.

A child that was forked ends by ``os._exit``, which its peers would take for a death.
"""

import os
import sys
import threading

from shoal._extension import _C

_registered_in = 0


def leave_when_child_returns() -> None:
    """Does nothing in any other process. Call it after joining a group."""
    global _registered_in
    if _registered_in == os.getpid() or "multiprocessing.util" not in sys.modules:
        return
    _registered_in = os.getpid()
    import multiprocessing.util

    process = multiprocessing.current_process()
    method = getattr(process, "_start_method", None)
    # The default method is this process's own, unless it was spawned and then chose another.
    if method is None and "--multiprocessing-fork" not in sys.orig_argv:
        method = multiprocessing.get_start_method(allow_none=True)
    is_child = multiprocessing.parent_process() is not None
    # A process of `shoal.multiprocessing` sees to this itself.
    is_shoals = hasattr(process, "_skips_interpreter_exit")
    if is_child and method in ("fork", "forkserver") and not is_shoals:
        multiprocessing.util.Finalize(None, _leave, exitpriority=-sys.maxsize)


def _leave() -> None:
    # Before Python 3.13, threads are joined only after this, and may still be using a group.
    others = set(threading.enumerate()) - {threading.current_thread()}
    if all(thread.daemon for thread in others):
        _C.finish_at_exit()
