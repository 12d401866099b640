"""Batches for a DataLoader, built in Shoal's shared memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data._utils import collate as torch_collate

from shoal._extension import _C
from shoal._pickling import move_if_private
from shoal._tensors import CPU


def collate(batch: Sequence[Any]) -> Any:
    """A `collate_fn` that returns what `default_collate` does, in Shoal's shared memory.

    Workers then hand over their batches with no copy, and use no space in `/dev/shm`.
    """
    # Read on each call, since programs may extend torch's table.
    functions: dict[Any, Callable[..., Any]] = {
        kind: functools.partial(_collate_with, function)
        for kind, function in torch_collate.default_collate_fn_map.items()
    }
    return torch_collate.collate(batch, collate_fn_map=functions)


def _collate_with(function: Callable[..., Any], batch: Sequence[Any], **options: Any) -> Any:
    if function is torch_collate.collate_tensor_fn and all(map(_can_stack_in_place, batch)):
        dtype = functools.reduce(torch.promote_types, {sample.dtype for sample in batch})
        stacked = _C.empty_shared((len(batch), *batch[0].shape), dtype, CPU, False)
        return torch.stack(tuple(batch), out=stacked)
    collated = function(batch, **options)
    if isinstance(collated, torch.Tensor):
        move_if_private(collated)
    return collated


def _can_stack_in_place(sample: object) -> bool:
    return (
        isinstance(sample, torch.Tensor)
        and sample.is_cpu
        and not sample.requires_grad
        and _C.is_plain(sample)
    )
