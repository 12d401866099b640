"""Completes ``dist.shrink_group`` for Shoal's groups.

Torch's function assumes that exactly the ranks it was given are gone, that the store is still
there, and that the group has one device. Three of its steps are wrapped, for Shoal's groups alone.
"""

import functools
import hashlib
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from shoal import _nccl
from shoal._compatibility import backend_of
from shoal._extension import _C

_c10d: Any = distributed_c10d


def install() -> None:
    """Wraps the steps that choose the backend, name the new group, and install it."""
    choose = _c10d._validate_shrink_backend_requirements
    describe = _c10d._extract_group_metadata
    replace = _c10d._finalize_shrunk_group

    @functools.wraps(choose)
    def choose_backend(info: dict[str, Any]) -> object:
        backend = _only_backend(info["process_group"])
        if backend is None:
            return choose(info)
        return _DefaultBackend(backend) if info["is_default_group"] else backend

    @functools.wraps(describe)
    def describe_group(old: Any) -> Any:
        count = _c10d._world.group_count
        metadata = describe(old)
        if _only_backend(old) is not None:
            # Torch counts groups, to name them. But the ranks outside a subgroup know nothing of
            # this one, and all must count alike. So its name comes from the old one instead.
            _c10d._world.group_count = count
            origin = f"{old.group_name} of {old.size()}, shrunk"
            metadata["new_group_name"] = hashlib.sha256(origin.encode()).hexdigest()[:40]
        return metadata

    @functools.wraps(replace)
    def replace_group(info: dict[str, Any], excluded: set[int], backend: Any, *rest: Any) -> Any:
        finish = functools.partial(replace, info, excluded, backend, *rest)
        return _replace(info, backend, finish) if isinstance(backend, _C.Backend) else finish()

    _c10d._validate_shrink_backend_requirements = choose_backend
    _c10d._extract_group_metadata = describe_group
    _c10d._finalize_shrunk_group = replace_group


def _only_backend(group: Any) -> _C.Backend | None:
    """Shoal's backend, if it serves all of the group's devices."""
    backends = [backend_of(group, device) for device in group._device_types]
    return backends[0] if backends and all(backends) else None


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
        successor = self._backend.shrink(excluded, flags, options)
        for backend in everyone:
            backend.fail_pending_work(excluded)
        return successor


def _replace(info: dict[str, Any], backend: _C.Backend, finish: Any) -> Any:
    """Lets torch `finish` the shrink, and corrects what it has assumed."""
    world, old = _c10d._world, info["process_group"]
    devices = old._device_types
    kind = getattr(dist.ProcessGroup.BackendType, old._get_backend_name().upper())
    world.pg_map[old] = (world.pg_map[old][0], backend.store)
    recorders = getattr(world, "pg_flight_recorder_hooks", {})
    config = dist.BackendConfig(world.pg_backend_config[old]) if old in recorders else None
    new = finish()

    ranks = backend.options.global_ranks_in_group or range(backend.size())
    world.pg_group_ranks[new] = {rank: index for index, rank in enumerate(ranks)}
    for device in devices:
        new._register_backend(device, kind, backend)
    new._set_default_backend(kind)
    if _nccl.CUDA in devices and not backend.stands_in_for_gloo:
        backend.serve_cuda()
    if config and new not in recorders:
        _c10d._maybe_attach_flight_recorder(new, config, list(ranks))
    return new
