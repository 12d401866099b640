"""The GPUs of a test: real ones if TEST_ON_GPU is set, and otherwise those of simulate.py.

CUDA does not survive a fork, so only a test's child processes may use it.
"""

import contextlib
import ctypes
import os
import re
import tempfile
import threading
from pathlib import Path

import pytest
import torch
import torch._dynamo  # DDP and optimizers would import it in every rank, which takes seconds.
import torch.distributed as dist
from ranks import join, run_processes

REAL = "TEST_ON_GPU" in os.environ
if not REAL:
    if "CUDA_DOUBLES" not in os.environ:
        pytest.exit("Run these tests by `make test-gpu-sim`, or set TEST_ON_GPU.", 2)
    _driver = ctypes.CDLL("libcuda.so.1")
    ctypes.CDLL(Path(os.environ["CUDA_DOUBLES"], "libdouble_aten.so")).CudaDoubleReplaceKernels()
# Counting may start CUDA.
COUNT = run_processes(1, lambda _: torch.cuda.device_count())[0]


def _nccl_shares_gpus():
    """Whether NCCL can be told to take several ranks on one GPU."""
    if not REAL:
        return True
    loaded = re.search(r"/\S*libnccl\.so\S*", Path("/proc/self/maps").read_text())
    return bool(loaded) and b"NCCL_MULTI_RANK_GPU_ENABLE" in Path(loaded[0]).read_bytes()


NCCL_SHARES_GPUS = _nccl_shares_gpus()

only_double = pytest.mark.skipif(REAL, reason="looks inside the double")


def contexts():
    """The double's GPUs on which this process has a context."""
    mask = max(_driver.CudaDoubleContexts(), 0)
    return {gpu for gpu in range(COUNT) if mask >> gpu & 1}


@contextlib.contextmanager
def holding(device):
    """Holds back what the current stream gets next: to the block's end, or for a second if real."""
    if REAL:
        with torch.cuda.device(device):
            torch.cuda._sleep(2_000_000_000)
        yield
        return
    gate = Path(tempfile.mkdtemp(), "open")
    stream = ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream)
    _driver.CudaDoubleHold(stream, device.index, bytes(gate))
    try:
        yield
    finally:
        gate.touch()


def keep_busy(device, seconds=0.1):
    """Holds back the current stream's later work for a while."""
    if REAL:
        with torch.cuda.device(device):
            return torch.cuda._sleep(int(seconds * 2e9))
    hold = contextlib.ExitStack()
    hold.enter_context(holding(device))
    threading.Timer(seconds, hold.close).start()


def run_on_gpus(placement, body, ipc=False, killed=()):
    """Runs `body(rank, device)` in the default group. `placement` lists each rank's GPU."""
    assert COUNT > 0
    if max(placement) >= COUNT:
        pytest.skip(f"needs {max(placement) + 1} GPUs")
    with tempfile.TemporaryDirectory() as folder:

        def run(rank):
            os.environ["SHOAL_CUDA_IPC"] = str(int(ipc))
            join(os.path.join(folder, "store"), rank, len(placement))
            torch.cuda.set_device(placement[rank])
            result = body(rank, torch.device("cuda", placement[rank]))
            if dist.is_initialized():
                dist.destroy_process_group()
            return result

        return run_processes(len(placement), run, killed)
