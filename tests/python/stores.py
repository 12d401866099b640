"""A store that is written in Python."""

import os
import time

import torch.distributed as dist


class FolderStore(dist.Store):
    """All that Gloo needs of a store, and no more."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def _path(self, key):
        return self.folder / key.replace("/", "_")

    def set(self, key, value):
        draft = self.folder / str(os.getpid())
        draft.write_bytes(value)
        draft.rename(self._path(key))

    def get(self, key):
        return self._path(key).read_bytes()

    def wait(self, keys, timeout):
        time.sleep(timeout.total_seconds())
        if not all(self._path(key).exists() for key in keys):
            raise TimeoutError(keys)
