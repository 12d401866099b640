"""Records, from outside a program, which backends it made and what Shoal's carried.

With this folder on PYTHONPATH, torch calls `load` when it is imported. Each process then appends
lines of JSON to the file that OBSERVER_LOG names. It keeps no group alive.
"""

import atexit
import json
import os
import sys
import weakref


def _write(**record):
    with open(os.environ["OBSERVER_LOG"], "a") as log:
        log.write(json.dumps(record) + "\n")


def load():
    from torch.distributed import ProcessGroup

    register_backend, shutdown = ProcessGroup._register_backend, ProcessGroup.shutdown
    unread = weakref.WeakSet()

    def observed_register_backend(group, device, kind, backend=None):
        # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around each backend.
        made = type(getattr(backend, "wrapped_pg", backend))
        package = made.__module__.partition(".")[0]
        _write(backend="shoal" if package == "shoal" else made.__name__)
        if package == "shoal":
            unread.add(group)
        register_backend(group, device, kind, backend)

    def read_counters(group):
        if group in unread:
            unread.remove(group)
            _write(process=os.getpid(), operations=sys.modules["shoal"].stats(group)["operations"])

    def observed_shutdown(group):
        read_counters(group)
        shutdown(group)

    ProcessGroup._register_backend = observed_register_backend
    ProcessGroup.shutdown = observed_shutdown
    atexit.register(lambda: [read_counters(group) for group in list(unread)])
