"""Makes ``"shoal"`` a backend name that ``torch.distributed`` knows, and makes its backends."""

import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _DistributedBackendOptions

from shoal import _compatibility, _exit, _nccl, _shrink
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
    _shrink.install()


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
    _nccl.announce_gpu(group)
    backend = _C.Backend.create(
        group.store,
        group.group_rank,
        group.group_size,
        timeout,
        group.global_ranks_in_group,
        has_nccl,
        _nccl.copy_options(options) if _nccl.is_options(options) else None,
        getattr(group, "enable_reconfigure", False),
    )
    _exit.leave_when_child_returns()
    # Before 2.14, torch does not tell a plug-in what the ranks outside the group have split.
    parent = getattr(group, "split_from", None) or sys._getframe(1).f_locals.get("split_from")
    # A name that is no number means `use_local_synchronization`: those ranks have done nothing.
    if _nccl.is_backend(parent) and group.group_id.isdigit():
        backend.set_split_source(parent)
    return backend
