"""``python -m shoal doctor``"""

import argparse
import os
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

import shoal
from shoal.testing import RankError, spawn


class _Check(NamedTuple):
    title: str
    route: str
    environment: dict[str, str]
    remedy: str
    gpus: tuple[int, int] | None = None  # Of the two ranks.


_ALLOW_MEMFD = "Unset SHOAL_ROUTE, and let the sandbox allow memfd_create and Unix sockets."
_NO_IPC = {"SHOAL_CUDA_IPC": "0"}
_CHECKS = [
    _Check("shared memory, ordinary tensors", "staged", {}, _ALLOW_MEMFD),
    _Check("shared memory, shared tensors in place", "in_place", {}, _ALLOW_MEMFD),
    _Check(
        "Gloo, for groups that span machines",
        "gloo",
        {"SHOAL_ROUTE": "gloo"},
        "Set GLOO_SOCKET_IFNAME to an interface that is up. One machine does not need this route.",
    ),
    _Check("CUDA, two ranks on one GPU", "staged", _NO_IPC, _ALLOW_MEMFD, (0, 0)),
    _Check("CUDA, NCCL", "nccl", _NO_IPC, "Run with NCCL_DEBUG=WARN to see why.", (0, 1)),
    _Check(
        "CUDA, the IPC kernel",
        "cuda_ipc",
        {"SHOAL_CUDA_IPC": "1"},
        "It needs a build with nvcc, and GPUs with peer access. NCCL does without it.",
        (0, 1),
    ),
]


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.description = "Tries each route on two ranks. Fails unless shared memory works."
    parser.set_defaults(run=_run)


def _run(_options: argparse.Namespace) -> int:
    cores = len(os.sched_getaffinity(0))
    print(f"Shoal {shoal.__version__}, torch {torch.__version__}, {cores} usable cores", flush=True)
    problems = []
    for check in _CHECKS:
        if check.gpus and max(check.gpus) >= (found := torch.cuda.device_count()):
            print(f"{'none':7}{check.title}: torch sees {found} GPUs", flush=True)
            continue
        problem = _try(check)
        problems.append(problem)
        print(f"{'FAILS' if problem else 'works':7}{check.title}", flush=True)
        if problem:
            print(f"{'':7}{problem}\n{'':7}{check.remedy}", flush=True)
    return 1 if problems[0] else 0


def _try(check: _Check) -> str | None:
    """What went wrong, if anything."""
    try:
        with mock.patch.dict(os.environ, check.environment):
            routes = spawn(_all_reduce, 2, check, timeout=60)[0]
    except (RankError, TimeoutError) as error:
        text = str(error).strip()
        return text[text.rfind("shoal: ") :] if "shoal: " in text else text.splitlines()[-1]
    return None if routes == [check.route] else f"The data took the route {routes[0]!r} instead."


def _all_reduce(rank: int, check: _Check) -> list[str]:
    device = torch.device("cuda", check.gpus[rank]) if check.gpus else None
    tensor = shoal.empty(1 << 20) if check.route == "in_place" else torch.empty(1024, device=device)
    dist.all_reduce(tensor.fill_(rank + 1))
    if not tensor.eq(3).all():
        raise AssertionError("all_reduce gave a wrong result")
    return list(shoal.stats()["operations"]["all_reduce"])
