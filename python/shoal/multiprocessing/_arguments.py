"""Finds the tensors in a forked process's arguments.

A fork pickles nothing, yet must share what the other start methods do. So this follows the parts
that pickling would, without recursion, and passes over what can't be pickled or holds only bytes.
"""

import sys
import types
import warnings
from collections.abc import Collection
from typing import Any

import torch

from shoal._extension import _C
from shoal._pickling import move_if_private

SCALARS = frozenset({int, float, complex, bool, str, bytes, type(None)})

_SEQUENCES = frozenset({tuple, list, set, frozenset})
_PICKLED_BY_NAME = (type, types.FunctionType, types.ModuleType)

# Stops an object that makes up new parts without end, as a proxy for remote calls can.
_DEEPEST = 1_000_000


def move_tensors_in(root: object) -> None:
    """Moves the private tensors that pickling `root` would reach."""
    seen: dict[int, object] = {}  # Holds each object, so that no other can take its id.
    pending = [(root, 0)]
    while pending:
        value, depth = pending.pop()
        if type(value) in SCALARS or id(value) in seen:
            continue
        if depth > _DEEPEST:
            warnings.warn(
                f"a process's arguments are nested without end at a {type(value).__name__}, so "
                "some of their tensors may not be shared. Call shoal.share_ on those first",
                stacklevel=3,
            )
            return
        seen[id(value)] = value
        parts = _visit(value)
        if not SCALARS.issuperset(map(type, parts)):
            pending += [(part, depth + 1) for part in parts]


def _visit(value: Any) -> Collection[object]:
    """Moves `value` if it is a tensor or a storage, and returns its parts."""
    kind = type(value)  # Unlike isinstance, this runs none of a proxy's code.
    if kind in _SEQUENCES:
        return tuple(value)
    if kind is dict:
        return [*value, *value.values()]
    if issubclass(kind, _PICKLED_BY_NAME):
        return ()
    if issubclass(kind, torch.TypedStorage):
        return [value._untyped_storage]
    if issubclass(kind, torch.UntypedStorage):
        move_if_private(value, forking=True)
        return ()
    if issubclass(kind, torch.Tensor):
        if torch.nn.parameter.is_lazy(value) or not value.is_cpu or value.is_mkldnn:
            return ()
        if _C.is_plain(value):
            move_if_private(value, forking=True)
            return () if kind in (torch.Tensor, torch.nn.Parameter) else [vars(value)]
    try:
        if _is_buffer(value):  # Its reduction may be a copy of all its bytes.
            return [getattr(value, "__dict__", None)]
        reduced = value.__reduce_ex__(5)  # A callable, arguments, state, and two iterators.
        return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
    except Exception:
        return ()


def _is_buffer(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if numpy is not None and issubclass(type(value), numpy.ndarray):
        return not value.dtype.hasobject
    try:
        memoryview(value).release()
    except TypeError:
        return False
    return True
