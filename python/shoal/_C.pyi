import os
from datetime import timedelta

from torch._C import _distributed_c10d as c10d

version: str

class FileStore(c10d.Store):
    def __init__(self, path: str | os.PathLike[str], world_size: int = -1) -> None: ...
    @property
    def path(self) -> str: ...

class Backend(c10d.Backend):
    @staticmethod
    def create(
        store: c10d.Store, rank: int, size: int, timeout: timedelta, global_ranks: list[int], /
    ) -> Backend: ...
    def traffic(self) -> list[tuple[str, str, int, int]]: ...
