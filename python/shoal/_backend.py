"""Makes ``"shoal"`` a backend name that ``torch.distributed`` knows."""

import functools
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store, _DistributedBackendOptions
from torch.distributed import distributed_c10d

from shoal._extension import _C

NAME = "shoal"


def register() -> None:
    """Registers the backend. From torch 2.14 on, torch calls this when it first meets the name."""
    if NAME in dist.Backend.backend_list and NAME.upper() in dist.Backend._plugins:
        return
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    _admit_to_monitored_barrier()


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


def _admit_to_monitored_barrier() -> None:
    """Lets Shoal's groups, and only those, past torch's check that the backend is Gloo."""
    original = distributed_c10d.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(
        group: dist.ProcessGroup | None = None,
        timeout: timedelta | float | None = None,
        wait_all_ranks: bool = False,
    ) -> None:
        if distributed_c10d._rank_not_in_group(group) or not _serves_cpu(group):
            original(group, timeout, wait_all_ranks)  # type: ignore[arg-type, unused-ignore]
            return
        if timeout is None:
            timeout = timedelta(milliseconds=-1)  # Torch's "unset": the group's own.
        elif not isinstance(timeout, timedelta):
            timeout = timedelta(seconds=timeout)
        resolved: Any = group or distributed_c10d._get_default_group()  # Its stub lacks the method.
        resolved.monitored_barrier(timeout, wait_all_ranks=wait_all_ranks)

    distributed_c10d.monitored_barrier = dist.monitored_barrier = monitored_barrier


def _serves_cpu(group: dist.ProcessGroup | None) -> bool:
    return f"cpu:{NAME}" in dist.get_backend_config(group).split(",")
