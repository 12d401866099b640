"""Runs one job on "nccl" and on "shoal", and gives what each rank computed and asked of NCCL."""

import os
import re
import tempfile
from datetime import timedelta
from pathlib import Path

import gpus
import pytest
import torch
import torch.distributed as dist
from ranks import HANG_SECONDS, run_processes

import shoal

# From 2.15, "nccl" is a rewrite that connects a group when it is made.
REWRITTEN = torch.torch_version.TorchVersion(torch.__version__) >= "2.15"
# How a program chooses its GPU: `device_id=`, or `set_device` before or after it makes the group.
STARTS = ("device_id", "set_device", "set_device_late")

_CALL = re.compile(
    r"(\w+): opCount .* (count \d+ datatype \d+ op \d+ root -?\d+) comm (\w+) .* stream (\S+)"
)
_INIT = re.compile(r"(nccl\w+) comm (\w+) (rank \d+ nranks \d+ cudaDev \d+) .*Init START")
_END = re.compile(r"comm (\w+) rank .*- (Destroy|Abort) COMPLETE")


class NcclLog:
    """This process's NCCL calls, from NCCL's own log. Numbers take the place of addresses."""

    def __init__(self, path):
        self._path, self._read, self._comms, self._streams = path, 0, [], []
        os.environ.update(
            NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,COLL,DESTROY", NCCL_DEBUG_FILE=str(path)
        )

    def take(self):
        """The calls since the last time."""
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        new, self._read = lines[self._read :], len(lines)
        return [call for line in new if (call := self._parse(line))]

    def _parse(self, line):
        if found := _INIT.search(line):
            # An address may be used again.
            self._comms = [None if comm == found[2] else comm for comm in self._comms] + [found[2]]
            return f"{found[1]} {self._comm(found[2])} {found[3]}"
        if found := _CALL.search(line):
            if found[4] not in self._streams:
                self._streams.append(found[4])
            stream = self._streams.index(found[4])
            return f"{found[1]} {found[2]} {self._comm(found[3])} stream{stream}"
        if found := _END.search(line):
            return f"{found[2]} {self._comm(found[1])}"
        return re.sub(r"0x\w+", lambda a: self._comm(a[0]), line.partition("double: ")[2])

    def _comm(self, address):
        return f"comm{self._comms.index(address)}"


def run_job(backend, size, body, start="set_device", killed=(), **options):
    """Gives `body(rank, device, log)` of each rank. `options` are for `init_process_group`."""
    if size > gpus.COUNT and not gpus.NCCL_SHARES_GPUS:
        pytest.skip(f"needs {size} GPUs, or an NCCL that has NCCL_MULTI_RANK_GPU_ENABLE")
    options.setdefault("timeout", timedelta(seconds=HANG_SECONDS))
    with tempfile.TemporaryDirectory() as folder:

        def run(rank):
            os.environ.pop("LOCAL_RANK", None)
            os.environ["SHOAL_CUDA_IPC"] = "0"
            if size > gpus.COUNT:
                os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
            os.chdir(folder)
            log = NcclLog(Path(folder, f"log{rank}"))
            device = torch.device("cuda", rank % gpus.COUNT)
            if start in ("device_id", "set_device"):
                torch.cuda.set_device(device)
            dist.init_process_group(
                backend,
                store=shoal.FileStore(Path(folder, "store"), size),
                rank=rank,
                world_size=size,
                device_id=device if start == "device_id" else None,
                **options,
            )
            if start == "set_device_late":
                torch.cuda.set_device(device)
            result = body(rank, device, log)
            if dist.is_initialized():
                dist.destroy_process_group()
            return result

        return run_processes(size, run, killed)


def on_both(size, body, start="set_device", **options):
    """Gives what the ranks return, which must be the same on both backends."""
    expected = run_job("nccl", size, body, start, **options)
    assert run_job("shoal", size, body, start, **options) == expected
    return expected
