"""Loads the compiled module."""

import torch  # noqa: F401
from shoal import _C

__all__ = ["_C"]
