"""Gets Shoal's groups past the places where torch tests a backend's name, type or class."""

import functools
import math
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from shoal import _nccl
from shoal._extension import _C

CPU = torch.device("cpu")


def install() -> None:
    """Wraps four of torch's functions. They treat other backends' groups as before."""
    _admit_to_monitored_barrier()
    _finish_new_groups()
    _split_from_nccl()
    _default_to_the_gpu()


def backend_of(group: object, device: torch.device = CPU) -> _C.Backend | None:
    """Shoal's backend for a device in `group`, if it has one. A backend is its own."""
    if isinstance(group, dist.ProcessGroup):
        if device not in group._device_types:
            return None
        group = group._get_backend(device)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around each backend.
    backend = getattr(group, "wrapped_pg", group)
    return backend if isinstance(backend, _C.Backend) else None


def _admit_to_monitored_barrier() -> None:
    """Lets Shoal's groups, and only those, past torch's check that the backend is Gloo."""
    original = distributed_c10d.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(
        group: dist.ProcessGroup | None = None,
        timeout: timedelta | float | None = None,
        wait_all_ranks: bool = False,
    ) -> None:
        resolved: Any = dist.group.WORLD if group is None else group
        backend = backend_of(resolved)
        if backend is None or backend.stands_in_for_gloo:
            original(group, timeout, wait_all_ranks)  # type: ignore[arg-type, unused-ignore]
            return
        if timeout is None:
            timeout = timedelta(milliseconds=-1)  # Torch's "unset": the group's own.
        elif not isinstance(timeout, timedelta):
            timeout = timedelta.max if timeout == math.inf else timedelta(seconds=timeout)
        resolved.monitored_barrier(timeout, wait_all_ranks=wait_all_ranks)

    distributed_c10d.monitored_barrier = dist.monitored_barrier = monitored_barrier


def _finish_new_groups() -> None:
    """Torch gives a plug-in no access to its group, but passes each new one to this function."""
    c10d: Any = distributed_c10d
    original = c10d._register_process_group

    @functools.wraps(original)
    def register_process_group(group_name: str, group: Any) -> None:
        if type(group) is dist.ProcessGroup:
            _set_backend_type(group)
            _set_description(group, group_name)
            if (backend := backend_of(group, _nccl.CUDA)) and not backend.stands_in_for_gloo:
                backend.serve_cuda()
                _nccl.connect_if_announced(group, backend)
        original(group_name, group)

    c10d._register_process_group = register_process_group


def _split_from_nccl() -> None:
    """Has a new group's NCCL backend split from the one inside the default group's backend."""
    c10d: Any = distributed_c10d
    original = c10d._get_split_source

    @functools.wraps(original)
    def get_split_source(parent: Any, *requested: Any) -> Any:
        backend = backend_of(parent, _nccl.CUDA)
        if backend is None or backend.stands_in_for_gloo:
            return original(parent, *requested)
        # Before 2.15, torch does not say which backend the new group is to have.
        wanted = str(requested[0] if requested else sys._getframe(1).f_locals.get("backend"))
        uses_nccl = {"nccl", "shoal", "cuda:nccl", "cuda:shoal"} & set(wanted.split(","))
        nccl = backend.connected_nccl
        return nccl if uses_nccl and nccl is not None and nccl.supports_splitting else None

    c10d._get_split_source = get_split_source


def _default_to_the_gpu() -> None:
    """Makes the GPU the default device of a group that is connected to NCCL, as it is on "nccl"."""
    c10d: Any = distributed_c10d
    original = c10d._get_pg_default_device

    @functools.wraps(original)
    def get_default_device(group: Any = None) -> Any:
        backend = backend_of(group or dist.group.WORLD, _nccl.CUDA)
        return _nccl.CUDA if backend and backend.connected_nccl else original(group)

    c10d._get_pg_default_device = get_default_device


def _set_description(group: Any, name: str) -> None:
    """Tells errors what to call the group: its `group_desc` if it has one, and else its name."""
    for device in group._device_types:
        if backend := backend_of(group, device):
            text = group.group_desc
            backend.set_description(name if text in ("", "undefined") else text)


def _set_backend_type(group: Any) -> None:
    """Replaces the type "custom", which libraries take for a fake group that moves no data.

    A group's name comes from a fixed list of types. For the CPU alone Shoal takes Gloo's, which
    makes torch keep tensors on the CPU. With a GPU it takes UCC's, which no library singles out.
    """
    types = dist.ProcessGroup.BackendType
    devices = group._device_types
    ours = [device for device in devices if backend_of(group, device)]
    named = [device for device in ours if group._get_backend(device).name() == "shoal"]
    # DDP casts whatever has Gloo's type to Gloo's class, which crashes on torch's debug wrapper.
    wrapped = any(hasattr(group._get_backend(device), "wrapped_pg") for device in ours)
    name = group._get_backend_name()
    if any(getattr(backend_of(group, device), "reconfigurable", False) for device in ours):
        # Torch keeps the old type too, and refuses to reconfigure a group that has two.
        if name == "undefined":
            group._set_default_backend(types.CUSTOM if named else types.GLOO)
        return
    if not named and name == "undefined" and devices and list(dist.Backend._plugins) == ["SHOAL"]:
        # Before 2.14, any plug-in takes the type away from groups such as "cpu:gloo".
        group._set_default_backend(types.GLOO)
        name = "gloo"
    if named and name in ("custom", "undefined"):
        retyped = named
    elif wrapped and name == "gloo" and not named:
        retyped = ours
    else:
        return
    # Devices that share a type in a group share its backend too.
    taken = {group._get_backend(device).name() for device in devices if device not in retyped}
    if retyped == [CPU] and "gloo" not in taken and not wrapped:
        chosen = types.GLOO
    elif "ucc" not in taken:
        chosen = types.UCC
    else:
        return
    for device in retyped:
        group._register_backend(device, chosen, group._get_backend(device))
    group._set_default_backend(chosen)
