"""Makes torch's own NCCL backend as ``"nccl"`` would, and when it would.

backend/torch/python_nccl.cc calls the functions down to `create`.
"""

import copy
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store, _DistributedBackendOptions
from torch.distributed import distributed_c10d

from shoal._extension import _C

CUDA = torch.device("cuda")

_c10d: Any = distributed_c10d


def cuda_in_use() -> bool:
    """Whether this process has begun to use CUDA. Asking does not begin it."""
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call, unused-ignore]


def current_gpu() -> torch.device | None:
    """This thread's current GPU, if the process has a context on it."""
    if not cuda_in_use():
        return None
    index = torch.cuda.current_device()
    bindings: Any = torch._C
    return torch.device("cuda", index) if bindings._cuda_hasPrimaryContext(index) else None


def usual_gpu(rank: int | None = None) -> torch.device | None:
    """The current GPU if it is also the one that torch guesses for a rank of the job.

    Any other may only be the first GPU, in a process that has not chosen its own yet.
    """
    current = current_gpu()
    if current is None:
        return None
    if rank is None:
        rank = dist.get_rank() if dist.is_initialized() else 0
    guess = int(os.environ.get("LOCAL_RANK", rank)) % torch.cuda.device_count()
    return current if current.index == guess else None


def is_options(options: object) -> bool:
    """Whether these are options for NCCL."""
    return dist.is_nccl_available() and isinstance(options, dist.ProcessGroupNCCL.Options)


def copy_options(options: Any) -> Any:
    """Torch writes each group's name and ranks into the options, so no two may share them."""
    return dist.ProcessGroupNCCL.Options() if options is None else copy.deepcopy(options)


def connects_when_made() -> bool:
    """Whether "nccl" is torch's rewritten backend, as it is by default from 2.15."""
    creator = _creator()
    return creator is not None and creator is not getattr(_c10d, "_create_nccl_process_group", None)


def create(
    store: Store,
    rank: int,
    size: int,
    timeout: timedelta,
    global_ranks: list[int],
    name: str,
    description: str,
    bound_to: torch.device | None,
    split_from: object,
    options: Any,
) -> object:
    """Makes the backend."""
    if global_ranks and not connects_when_made():
        _make_default_groups_first()
    options = copy_options(options)
    options._timeout = timeout
    if creator := _creator():
        request: Any = _DistributedBackendOptions()
        request.store, request.group_rank, request.group_size = store, rank, size
        request.timeout, request.global_ranks_in_group = timeout, global_ranks
        request.group_id, request.split_from = name, split_from
        if hasattr(request, "group_desc"):
            request.group_desc = description
        # The creator reads only the device from it.
        request.process_group = group = dist.ProcessGroup(store, rank, size)
        group.bound_device_id = bound_to
        return creator(request, options)
    options.global_ranks_in_group, options.group_name = global_ranks, name
    if split_from is not None:
        options.split_from = split_from
        options.split_color = _c10d._process_group_color(global_ranks)
    return dist.ProcessGroupNCCL(store, rank, size, options)


def announce_gpu(request: Any) -> None:
    """Before a group forms: tells the peers whether this rank has chosen its GPU."""
    group = getattr(request, "process_group", None)
    if group is None or group.bound_device_id or not dist.is_nccl_available():
        return
    if torch.accelerator.device_count() and connects_when_made():
        ranks = request.global_ranks_in_group or range(request.group_size)
        gpu = usual_gpu(ranks[request.group_rank])
        index = "" if gpu is None else str(gpu.index)
        group.get_group_store().set(_key_of(request.group_rank), index)


def connect_if_announced(group: Any, backend: _C.Backend) -> None:
    """Once it has formed: connects NCCL and binds the group, as "nccl" does with no `device_id`.

    That would start CUDA in a job that never uses it, so here every rank must have chosen its GPU.
    """
    if group.bound_device_id or backend.connected_nccl:
        return
    if not cuda_in_use() or not connects_when_made():
        return
    store, keys = group.get_group_store(), [_key_of(rank) for rank in range(group.size())]
    try:
        if not store.check(keys) or not all(indexes := store.multi_get(keys)):
            return
    except dist.DistError:
        return  # The store's host has left, so it was not waiting to connect.
    gpu = torch.device("cuda", int(indexes[group.rank()]))
    backend.eager_connect_single_device(gpu)
    if backend.connected_nccl:
        group.bound_device_id = gpu


def is_backend(backend: Any) -> bool:
    """Whether this is one of torch's own NCCL backends."""
    return backend is not None and str(backend.name()).startswith("nccl")


def _key_of(rank: int) -> str:
    return f"shoal/chosen_gpu/{rank}"


def _creator() -> Any:
    """What torch calls to make "nccl", from 2.14."""
    if not hasattr(_c10d, "_create_nccl_process_group"):
        return None
    _c10d.Backend._ensure_backend_registered("nccl")
    return _c10d.Backend._plugins["NCCL"].creator_fn


def _make_default_groups_first() -> None:
    """The first of the older backends gives the process its rank in the flight recorder's dumps."""
    world = dist.group.WORLD
    if world is not None and CUDA in world._device_types:
        backend = world._get_backend(CUDA)
        if isinstance(backend := getattr(backend, "wrapped_pg", backend), _C.Backend):
            backend.serve_cuda()
