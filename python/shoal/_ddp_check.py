"""Warns of DDP ranks whose parameters are the same memory, and so take every rank's step."""

import functools
import socket
import warnings

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from shoal._extension import _C
from shoal._mappings import mapping_at


@functools.cache
def install() -> None:
    """Has torch report each module that becomes part of another. It costs a step nothing."""
    register_module_module_registration_hook(_check)


def _check(parent: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or name != "module" or module is None:
        return
    group = getattr(parent, "process_group", None)
    if not isinstance(group, dist.ProcessGroup) or group.size() < 2:
        return
    for parameter in module.parameters():
        if parameter.requires_grad and _in_shared_host_memory(parameter):
            first = _first_rank_with(parameter.data_ptr(), group)
            if first != group.rank():
                warnings.warn(
                    f"ranks {first} and {group.rank()} have given DistributedDataParallel "
                    "parameters in the same shared memory, so each optimizer step will be applied "
                    "once for every rank. A model that is passed to a process is shared, not "
                    "copied: call `model = copy.deepcopy(model)` on each rank before wrapping it",
                    stacklevel=4,  # Past Module.__setattr__ and DDP's constructor.
                )
            return


def _in_shared_host_memory(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and _C.is_plain(tensor) and _C.is_shared(tensor)


def _first_rank_with(address: int, group: dist.ProcessGroup) -> int:
    """Asks the group's store. A collective would hang if a rank had no shared tensor."""
    mapping = mapping_at(address)
    if mapping is None:
        return group.rank()
    try:
        key = f"shoal/parameter/{_machine()}/{mapping.inode}/{mapping.offset}"
        store = dist.distributed_c10d._get_process_group_store(group)
        return int(store.compare_set(key, "", str(group.rank())))
    except Exception:  # DDP needs neither a registered group nor a store that can do this.
        return group.rank()


def _machine() -> str:
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{socket.gethostname()}/{boot.read().strip()}"
