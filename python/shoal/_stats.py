"""What this process has moved, waited and allocated."""

from typing import TypedDict

import torch.distributed as dist

from shoal._compatibility import backend_of
from shoal._extension import _C


class Traffic(TypedDict):
    """The calls of one operation that took one route, and the bytes that this rank passed."""

    calls: int
    bytes: int


class Stats(TypedDict):
    """The result of `stats`."""

    operations: dict[str, dict[str, Traffic]]
    waited_for: dict[int, float]
    allocator: dict[str, int]


def stats(group: dist.ProcessGroup | None = None) -> Stats:
    """Returns this rank's counters. It is not a collective.

    Args:
        group: A Shoal group. By default the world, if that exists and is one.

    Returns:
        Under `"operations"`, the group's calls and bytes by operation and then by route. Under
        `"waited_for"`, the seconds that this rank has waited in the group for each other one, by
        global rank. A wait counts for the rank that arrived last. Under `"allocator"`, this
        process's figures for shared memory.
    """
    backend = backend_of(dist.group.WORLD if group is None else group)
    if backend is None and group is not None:
        raise ValueError("stats needs a Shoal group that this rank belongs to")
    operations: dict[str, dict[str, Traffic]] = {}
    for operation, route, calls, size in backend.traffic() if backend else ():
        operations.setdefault(operation, {})[route] = {"calls": calls, "bytes": size}
    waited_for = backend.waited_for() if backend else {}
    return {"operations": operations, "waited_for": waited_for, "allocator": _C.allocator_stats()}
