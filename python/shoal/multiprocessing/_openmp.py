"""Keeps torch's OpenMP and BLAS working in a forked child."""

import ctypes
import os

import torch

_OMP_PAUSE_SOFT = 1
_OPENBLAS_OPENMP = 2

_libraries = ctypes.PyDLL(torch._C.__file__)  # Finds the symbols of all that torch links.
_pause = getattr(_libraries, "omp_pause_resource_all", None)
_importing_pid = os.getpid()


def before_fork() -> None:
    """Ends the worker threads: GNU OpenMP hangs in a child that expects its parent's."""
    if _pause is not None:
        _pause(_OMP_PAUSE_SOFT)


def prepare_child() -> None:
    """Keeps to one thread whatever can't use more in this process."""
    if os.getpid() == _importing_pid:
        return
    if _pause is None:
        torch.set_num_threads(1)
    # LLVM's OpenMP forgets its locks at a fork, and OpenBLAS goes on using one that it made before.
    # Only its threaded routines take that lock.
    threading_model = getattr(_libraries, "openblas_get_parallel", lambda: None)()
    if threading_model == _OPENBLAS_OPENMP and hasattr(_libraries, "__kmpc_fork_call"):
        _libraries.openblas_set_num_threads(1)
