"""Tensors in memory that other processes can map."""

import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeVar

import torch

from shoal._extension import _C

Device = torch.device | str | None
Shape = SupportsIndex | Sequence[SupportsIndex]
AnyTensor = TypeVar("AnyTensor", bound=torch.Tensor)


def empty(*size: Shape, dtype: torch.dtype | None = None, device: Device = None) -> torch.Tensor:
    """Returns an uninitialized tensor in Shoal's shared memory.

    Args:
        size: The shape, as several integers or one sequence, as for `torch.empty`.
        dtype: By default, `torch.get_default_dtype()`.
        device: Only the CPU, which is the default.

    Raises:
        torch.OutOfMemoryError: The machine or the cgroup does not have the memory.
    """
    require_cpu(device)
    return _C.empty_shared(as_shape(size[0] if len(size) == 1 else size), as_dtype(dtype))


def share_(tensor: AnyTensor) -> AnyTensor:
    """Moves the storage of a dense CPU tensor into Shoal's shared memory, and returns the tensor.

    Its views move with it. Whatever shared the old memory by other means, such as a NumPy array or
    a process that got it from `torch.multiprocessing`, no longer sees the tensor's values. No other
    thread may use the tensor during the call. Does nothing if `is_shared(tensor)`.
    """
    require_dense_cpu(tensor)
    _C.share_storage(tensor.untyped_storage())
    return tensor


def is_shared(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor lies in Shoal's shared memory, whichever process allocated it."""
    require_tensor(tensor)
    return _C.is_shared(tensor)


def empty_cache() -> None:
    """Returns the shared memory that this process has cached to the system."""
    _C.empty_cache()


def as_shape(shape: object) -> tuple[int, ...]:
    """Converts an integer or a sequence of them."""
    lengths: Sequence[Any] = shape if isinstance(shape, Sequence) else (shape,)
    return tuple(map(operator.index, lengths))


def as_dtype(dtype: object) -> torch.dtype:
    """Checks a dtype, and replaces None with the default."""
    if dtype is None:
        return torch.get_default_dtype()
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"expected a torch.dtype, got {type(dtype).__name__}")
    return dtype


def require_cpu(device: Device) -> None:
    """Raises unless `device` is the CPU or None."""
    if device is not None and torch.device(device).type != "cpu":
        raise ValueError(f"Shoal's tensors and streams are for the CPU only, not {str(device)!r}")


def require_tensor(tensor: object) -> None:
    """Raises unless `tensor` is one."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, got {type(tensor).__name__}")


def require_dense_cpu(tensor: torch.Tensor) -> None:
    """Raises unless `tensor` is just strided elements in host memory."""
    require_tensor(tensor)
    require_cpu(tensor.device)
    if not _C.is_plain(tensor):
        raise TypeError("expected a dense tensor, not a sparse, nested, quantized or wrapper one")
