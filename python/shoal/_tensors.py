"""Tensors in memory that other processes can map."""

import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeVar

import torch

from shoal._extension import _C

Device = torch.device | str | None
Shape = SupportsIndex | Sequence[SupportsIndex]
CPU = torch.device("cpu")
AnyTensor = TypeVar("AnyTensor", bound=torch.Tensor)


def empty(
    *size: Shape, dtype: torch.dtype | None = None, device: Device = None, pin_memory: bool = False
) -> torch.Tensor:
    """Returns an uninitialized tensor in Shoal's shared memory.

    Args:
        size: The shape, as several integers or one sequence, as for `torch.empty`.
        dtype: By default, `torch.get_default_dtype()`.
        device: The CPU, which is the default, or a CUDA device.
        pin_memory: For the CPU, memory that GPUs can copy at full speed.

    Raises:
        torch.OutOfMemoryError: The machine, the cgroup or the GPU does not have the memory.
    """
    place = as_device(device)
    if pin_memory and place.type != "cpu":
        raise ValueError("only CPU tensors can be pinned")
    if pin_memory or place.type == "cuda":
        start_cuda()
    shape = as_shape(size[0] if len(size) == 1 else size)
    return _C.empty_shared(shape, as_dtype(dtype), place, pin_memory)


def share_(tensor: AnyTensor) -> AnyTensor:
    """Moves the storage of a dense tensor into Shoal's shared memory, and returns the tensor.

    It stays on its device, and pinned if it was. Its views move with it. Whatever shared the old
    memory by other means, such as a NumPy array or a process that got it from
    `torch.multiprocessing`, no longer sees the tensor's values. No other thread
    may use the tensor during the call. Does nothing if `is_shared(tensor)`.
    """
    require_dense(tensor)
    share_storage(tensor.untyped_storage())
    return tensor


def share_storage(storage: torch.UntypedStorage) -> None:
    """Does the work of `share_`."""
    # Asking would start CUDA, or fail in a forked child.
    pinned = storage.device.type == "cpu" and cuda_started() and storage.is_pinned()
    _C.share_storage(storage, pinned)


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


def as_device(device: Device) -> torch.device:
    """Checks a device, and replaces None with the CPU."""
    place = CPU if device is None else torch.device(device)
    if place.type not in ("cpu", "cuda"):
        raise ValueError(f"Shoal's tensors and streams are for the CPU or CUDA, not {str(place)!r}")
    return place if place.type == "cuda" else CPU


def cuda_started() -> bool:
    """Returns whether torch uses CUDA in this process."""
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call, unused-ignore]


def start_cuda() -> None:
    """Lets torch set CUDA up, or raise if it can't."""
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call, unused-ignore]
    except AssertionError as error:  # From a build of torch for the CPU alone.
        raise RuntimeError(str(error)) from None


def require_tensor(tensor: object) -> None:
    """Raises unless `tensor` is one."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, got {type(tensor).__name__}")


def require_dense(tensor: torch.Tensor) -> None:
    """Raises unless `tensor` is just strided elements, on the CPU or a GPU."""
    require_tensor(tensor)
    as_device(tensor.device)
    if not _C.is_plain(tensor):
        raise TypeError("expected a dense tensor, not a sparse, nested, quantized or wrapper one")
