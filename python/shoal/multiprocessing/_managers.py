"""Managers whose connections share tensors. Torch's way takes a descriptor for each tensor."""

import multiprocessing.connection
import multiprocessing.managers
from typing import Any

from shoal.multiprocessing._channels import Connection


class _Listener(multiprocessing.connection.Listener):
    def accept(self) -> Connection:
        return Connection.adopt(super().accept())


def _client(*args: Any, **kwargs: Any) -> Connection:
    return Connection.adopt(multiprocessing.connection.Client(*args, **kwargs))


# A proxy carries the key of its serializer. Since this one is a class, a process that unpickles a
# proxy imports this module, and so has the entry.
_SERIALIZER: Any = _Listener
vars(multiprocessing.managers)["listener_client"][_SERIALIZER] = _Listener, _client


def start_manager(context: Any) -> multiprocessing.managers.SyncManager:
    """Returns a manager whose server is a running process of `context`."""
    manager = multiprocessing.managers.SyncManager(serializer=_SERIALIZER, ctx=context)
    manager.start()
    return manager
