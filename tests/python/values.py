"""Tensors that differ by rank and position, and what a reduction of them must give."""

import functools

import torch
from torch.distributed import ReduceOp

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
WIDE_UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
COMPLEX = [torch.complex64, torch.complex128]
REDUCIBLE = [torch.bool, *INTEGERS, *WIDE_UNSIGNED, *FLOATS, *FLOAT8, *COMPLEX]

_ORDERED = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
BIT_OPS = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]


def ops_for(dtype):
    """The reductions that mean something, as far as torch's Python layer lets them through."""
    if dtype == torch.bool:
        return _ORDERED + BIT_OPS
    if dtype.is_complex:
        return [ReduceOp.SUM, ReduceOp.AVG]
    return _ORDERED + [ReduceOp.AVG] + ([] if dtype.is_floating_point else BIT_OPS)


def values(shape, dtype, *key):
    """The same tensor for the same `key`, in any process."""
    generator = torch.Generator().manual_seed(hash(key) % 2**32)
    if dtype.is_complex:
        return torch.randn(shape, dtype=dtype, generator=generator)
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=torch.float64, generator=generator).to(dtype)
    low, high = (0, 2) if dtype == torch.bool else (-100 if dtype.is_signed else 0, 100)
    return torch.randint(low, high, shape, generator=generator).to(dtype)


def reduced(tensors, op):
    """In rank order, with narrow floats accumulated in float32 and rounded once."""
    dtype = tensors[0].dtype
    if dtype.is_complex:
        parts = [torch.view_as_real(tensor.resolve_conj()) for tensor in tensors]
        return torch.view_as_complex(reduced(parts, op).contiguous())
    if dtype.is_floating_point:
        wide = torch.float64 if dtype == torch.float64 else torch.float32
    else:
        wide = torch.bool if dtype == torch.bool else torch.int64
    combine = {
        ReduceOp.SUM: torch.add,
        ReduceOp.AVG: torch.add,
        ReduceOp.PRODUCT: torch.mul,
        ReduceOp.MIN: torch.minimum,
        ReduceOp.MAX: torch.maximum,
        ReduceOp.BAND: torch.bitwise_and,
        ReduceOp.BOR: torch.bitwise_or,
        ReduceOp.BXOR: torch.bitwise_xor,
    }[op]
    result = functools.reduce(combine, [tensor.to(wide) for tensor in tensors])
    if op == ReduceOp.AVG:
        rounding = None if dtype.is_floating_point else "trunc"
        result = result.div(torch.full_like(result, len(tensors)), rounding_mode=rounding)
    return result.to(dtype)


def assert_same(actual, expected, context=None):
    """Exactly the same values."""
    assert actual.dtype == expected.dtype, context
    if actual.dtype in FLOAT8 + WIDE_UNSIGNED:
        actual, expected = actual.double(), expected.double()
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{context}: {text}"
    )
