"""Backends that stand in for Gloo, under SHOAL_REPLACE_GLOO."""

import sys
from typing import Any

import torch.distributed as dist

from shoal import _exit
from shoal._extension import _C

_announced = False


def stand_in(
    store: Any = None,
    rank: int | None = None,
    size: int | None = None,
    timeout: Any = dist.default_pg_timeout,
    enable_reconfigure: bool = False,
    options: Any = None,
    **unknown: object,
) -> _C.Backend | None:
    """Takes the arguments of `ProcessGroupGloo`. None means that Gloo itself must take them."""
    gloo: Any = dist.ProcessGroupGloo
    options_type = gloo._Options
    if isinstance(timeout, options_type):
        options = timeout
    if unknown or rank is None or size is None:
        return None
    if options is not None and not isinstance(options, options_type):
        return None
    if options is None:
        options = options_type()
        options._timeout = timeout
        options.global_ranks_in_group = _global_ranks_of_new_group(size)
    # Between machines, only Gloo itself can use devices that the program has chosen.
    one_machine_only = bool(options._devices)
    reconfigurable = enable_reconfigure or getattr(options, "enable_reconfigure", False)
    if one_machine_only and reconfigurable:
        return None
    try:
        backend = _C.Backend.stand_in_for_gloo(
            store, rank, size, options, one_machine_only, reconfigurable
        )
    except dist.DistBackendError as error:
        # A join fails on every rank, but not with the same error on each.
        if one_machine_only and getattr(error, "kind", None) != "timeout":
            return None
        raise
    _exit.leave_when_child_returns()
    _announce(rank)
    return backend


def _global_ranks_of_new_group(size: int) -> list[int]:
    """Torch tells Gloo these only once it has joined, but an error in joining must name them."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    ranks = list(frame.f_locals.get("global_ranks_in_group", ())) if frame else []
    return ranks if len(ranks) == size else []


def _announce(rank: int) -> None:
    """The first rank of the job says once what has happened."""
    global _announced
    if not _announced and (dist.get_rank() if dist.is_initialized() else rank) == 0:
        print("shoal: standing in for Gloo, as SHOAL_REPLACE_GLOO is set", file=sys.stderr)
    _announced = True
