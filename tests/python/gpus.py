"""The GPUs of a test: real ones if TEST_ON_GPU is set, and otherwise those of tests/cuda.

CUDA does not survive a fork, so only a test's child processes may use it.
"""

import ctypes
import importlib
import os
import sys
import tempfile
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import join, run_processes

REAL = "TEST_ON_GPU" in os.environ
# Counting may start CUDA.
COUNT = run_processes(1, lambda _: torch.cuda.device_count())[0] if REAL else 4
DOUBLES = Path(os.environ.get("CUDA_DOUBLES", Path(__file__).parents[2] / "bazel-bin/tests/cuda"))

needs_gpus = pytest.mark.skipif(
    not REAL and torch.version.cuda is not None,
    reason="the double adds a CUDA device only to a build of torch that has none",
)
only_real = pytest.mark.skipif(not REAL, reason="needs torch's own CUDA kernels")
only_double = pytest.mark.skipif(REAL, reason="looks inside the double")


def prepare():
    """Lets this process use CUDA, and does not start it."""
    if REAL or "torch_double" in sys.modules:
        return
    ctypes.CDLL(DOUBLES / "libcuda.so.1", ctypes.RTLD_GLOBAL)
    sys.path.append(str(DOUBLES))
    recorder = importlib.import_module("torch_double").Recorder
    torch.cuda._lazy_init = lambda: setattr(torch.cuda, "_initialized", True)
    torch.cuda._is_in_bad_fork = lambda: False
    torch.cuda.get_device_capability = lambda _: (9, 0)
    torch.accelerator.current_accelerator = lambda **_: torch.device("cuda")
    torch.accelerator.device_count = lambda: COUNT
    torch.accelerator.is_available = lambda: True
    dist.is_nccl_available = lambda: True
    dist.ProcessGroupNCCL = lambda _store, rank, size, _options: recorder(rank, size)
    dist.ProcessGroupNCCL.Options = types.SimpleNamespace


def double():
    return sys.modules["torch_double"]


def contexts():
    """The double's GPUs that have a context, or None if CUDA has not been started."""
    mask = ctypes.CDLL(DOUBLES / "libcuda.so.1").CudaDoubleContexts()
    return None if mask < 0 else {gpu for gpu in range(COUNT) if mask >> gpu & 1}


def keep_busy(device, seconds=0.1):
    """Holds back the current stream's later work."""
    if REAL:
        with torch.cuda.device(device):
            torch.cuda._sleep(int(seconds * 2e9))
    else:
        double().keep_busy(device, seconds)


def run_on_gpus(placement, body, ipc=False, killed=()):
    """Runs `body(rank, device)` in the default group. `placement` lists each rank's GPU."""
    assert COUNT > 0
    if max(placement) >= COUNT:
        pytest.skip(f"needs {max(placement) + 1} GPUs")
    with tempfile.TemporaryDirectory() as folder:

        def run(rank):
            os.environ["SHOAL_CUDA_IPC"] = str(int(ipc))
            prepare()
            join(os.path.join(folder, "store"), rank, len(placement))
            if REAL:
                torch.cuda.set_device(placement[rank])
            result = body(rank, torch.device("cuda", placement[rank]))
            if dist.is_initialized():
                dist.destroy_process_group()
            return result

        return run_processes(len(placement), run, killed)
