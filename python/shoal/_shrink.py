"""Completes ``dist.shrink_group`` for Shoal's groups.

Torch's function assumes that exactly the ranks it was given are gone, that the store is still
there, and that the group has one device. Two of its steps are wrapped, for Shoal's groups alone.
"""

import functools
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from shoal import _nccl
from shoal._compatibility import backend_of
from shoal._extension import _C

_c10d: Any = distributed_c10d


def install() -> None:
    """Wraps the steps that choose the backend, and that replace the group."""
    choose = _c10d._validate_shrink_backend_requirements
    replace = _c10d._finalize_shrunk_group

    @functools.wraps(choose)
    def choose_backend(info: dict[str, Any]) -> object:
        group = info["process_group"]
        backends = [backend_of(group, device) for device in group._device_types]
        if not backends or backends[0] is None or not all(backends):
            return choose(info)
        return _DefaultBackend(backends[0]) if info["is_default_group"] else backends[0]

    @functools.wraps(replace)
    def replace_group(info: dict[str, Any], excluded: set[int], backend: Any, *rest: Any) -> Any:
        finish = functools.partial(replace, info, excluded, backend, *rest)
        return _replace(info, backend, finish) if isinstance(backend, _C.Backend) else finish()

    _c10d._validate_shrink_backend_requirements = choose_backend
    _c10d._finalize_shrunk_group = replace_group


class _DefaultBackend:
    """Shrinks the default group, for which survivors may have to leave calls in other groups."""

    def __init__(self, backend: _C.Backend) -> None:
        self._backend = backend

    def shrink(self, excluded: list[int], flags: int, options: object) -> object:
        everyone = [
            backend
            for group in _c10d._world.pg_map
            if isinstance(group, dist.ProcessGroup)
            for device in group._device_types
            if (backend := backend_of(group, device))
        ]
        self._backend.share_failure(everyone, excluded, flags)
        return self._backend.shrink(excluded, flags, options)


def _replace(info: dict[str, Any], backend: _C.Backend, finish: Any) -> Any:
    """Lets torch `finish` the shrink, and corrects what it has assumed."""
    world, old = _c10d._world, info["process_group"]
    devices = old._device_types
    kind = getattr(dist.ProcessGroup.BackendType, old._get_backend_name().upper())
    world.pg_map[old] = (world.pg_map[old][0], backend.store)
    # Torch counts the new group, and names it by the count. But the ranks outside a subgroup know
    # nothing of this, and all must count alike. So the name comes from the old one instead.
    count, world.group_count = world.group_count, int.from_bytes(old.group_name.encode(), "big")
    try:
        new = finish()
    finally:
        world.group_count = 0 if info["is_default_group"] else count

    ranks = backend.options.global_ranks_in_group or range(backend.size())
    world.pg_group_ranks[new] = {rank: index for index, rank in enumerate(ranks)}
    for device in devices:
        new._register_backend(device, kind, backend)
    new._set_default_backend(kind)
    if _nccl.CUDA in devices and not backend.stands_in_for_gloo:
        backend.serve_cuda()
    return new
