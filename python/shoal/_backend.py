"""Makes ``"shoal"`` a backend name that ``torch.distributed`` knows, and makes its backends."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store, _DistributedBackendOptions

from shoal import _compatibility
from shoal._extension import _C

NAME = "shoal"


def register() -> None:
    """Registers the backend. From torch 2.14 on, torch calls this when it first meets the name."""
    if NAME in dist.Backend.backend_list and NAME.upper() in dist.Backend._plugins:
        return
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    capabilities: dict[str, Any] = dist.Backend.backend_capability
    capabilities[NAME] = _Devices()
    _compatibility.install()


class _Devices(Sequence[str]):
    """The CPU, and CUDA if there is a GPU: torch puts tensors on any GPU that a backend lists.

    A program may choose its GPUs after its imports, so they are counted on each use.
    """

    def _list(self) -> list[str]:
        accelerator = torch.accelerator.current_accelerator()
        has_gpu = accelerator and accelerator.type == "cuda" and torch.accelerator.device_count()
        return ["cpu", "cuda"] if has_gpu else ["cpu"]

    def __iter__(self) -> Iterator[str]:
        return iter(self._list())

    def __getitem__(self, index: Any) -> Any:
        return self._list()[index]

    def __len__(self) -> int:
        return len(self._list())

    def __eq__(self, other: object) -> bool:
        return self._list() == other

    def __repr__(self) -> str:
        return repr(self._list())


def _create(group: _DistributedBackendOptions, options: object) -> _C.Backend:
    # Torch hands the timeout over as a float32 of seconds.
    timeout = timedelta(milliseconds=round(group.timeout / timedelta(milliseconds=1)))
    has_nccl = dist.is_nccl_available()
    return _C.Backend.create(
        group.store,
        group.group_rank,
        group.group_size,
        timeout,
        group.global_ranks_in_group,
        has_nccl,
        options if has_nccl and isinstance(options, dist.ProcessGroupNCCL.Options) else None,
    )


def create_nccl(
    store: Store,
    rank: int,
    size: int,
    timeout: timedelta,
    global_ranks: list[int],
    name: str,
    options: Any,
) -> object:
    """Makes torch's NCCL backend. The extension calls this for a group's first CUDA call."""
    options = options or dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    options.global_ranks_in_group = global_ranks or list(range(size))
    options.group_name = name
    # In newer torch the plain class connects every rank before a first message between two.
    if lazy := getattr(dist, "ProcessGroupNCCLLazy", None):
        if hasattr(options, "lazy_init"):
            options.lazy_init = True
        return lazy(store, rank, size, options)
    return dist.ProcessGroupNCCL(store, rank, size, options)
