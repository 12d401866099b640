"""Shoal: a ``torch.distributed`` backend that moves tensors through shared memory.

Importing it registers the backend, for ``dist.init_process_group("shoal")``.
"""

from shoal import _backend
from shoal._extension import _C

__all__ = ["FileStore"]
__version__: str = _C.version

FileStore = _C.FileStore

_backend.register()
