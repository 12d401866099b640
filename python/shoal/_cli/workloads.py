"""Each operation as a call to time, with the result that it must give."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist


class Workload(NamedTuple):
    call: Callable[[], Any]
    output: torch.Tensor
    expected: torch.Tensor | None  # After the first call. None if this rank gets nothing.


@dataclass
class Setting:
    """One rank's side of a measurement. A part is `count` float32 elements."""

    group: dist.ProcessGroup
    count: int
    empty: Callable[[int], torch.Tensor]

    def __post_init__(self) -> None:
        self.rank, self.size = self.group.rank(), self.group.size()

    def values(self, *ranks: int) -> torch.Tensor:
        """Those ranks' parts, end to end."""
        base = torch.arange(251.0).repeat(self.count // 251 + 1)[: self.count]
        return torch.cat([base + rank for rank in ranks])

    def own(self, parts: int = 1) -> torch.Tensor:
        return self.empty(parts * self.count).copy_(self.values(*[self.rank] * parts))

    def everyones(self) -> torch.Tensor:
        return self.values(*range(self.size))

    def total(self) -> torch.Tensor:
        return self.values(0) * self.size + sum(range(self.size))

    def on_root(self, value: Any) -> Any:
        return value if self.rank == 0 else None


def _renamed(new: str, old: str) -> Any:
    """Torch 2.13 renamed some functions, and the old names pay for a warning on every call."""
    return getattr(dist, new, None) or getattr(dist, old)


def _all_reduce(s: Setting) -> Workload:
    x = s.own()
    return Workload(lambda: dist.all_reduce(x, group=s.group), x, s.total())


def _reduce(s: Setting) -> Workload:
    x = s.own()
    return Workload(lambda: dist.reduce(x, 0, group=s.group), x, s.on_root(s.total()))


def _broadcast(s: Setting) -> Workload:
    x = s.own()
    return Workload(lambda: dist.broadcast(x, 0, group=s.group), x, s.values(0))


def _all_gather(s: Setting) -> Workload:
    x, out, call = s.own(), s.own(s.size), _renamed("all_gather_single", "all_gather_into_tensor")
    return Workload(lambda: call(out, x, group=s.group), out, s.everyones())


def _reduce_scatter(s: Setting) -> Workload:
    x, out, call = (
        s.own(s.size),
        s.own(),
        _renamed("reduce_scatter_single", "reduce_scatter_tensor"),
    )
    return Workload(lambda: call(out, x, group=s.group), out, s.total())


def _gather(s: Setting) -> Workload:
    x, out = s.own(), s.own(s.size)
    parts = s.on_root(list(out.chunk(s.size)))
    return Workload(lambda: dist.gather(x, parts, 0, group=s.group), out, s.on_root(s.everyones()))


def _scatter(s: Setting) -> Workload:
    parts, out = s.on_root(list(s.own(s.size).chunk(s.size))), s.own()
    return Workload(lambda: dist.scatter(out, parts, 0, group=s.group), out, s.values(0))


def _all_to_all(s: Setting) -> Workload:
    x, out = s.own(s.size), s.own(s.size)
    return Workload(lambda: dist.all_to_all_single(out, x, group=s.group), out, s.everyones())


def _send_recv(s: Setting) -> Workload:
    """Each rank sends to the next, and receives from the one before."""
    x, out = s.own(), s.own()
    following, previous = (s.rank + 1) % s.size, (s.rank - 1) % s.size

    def call() -> None:
        for work in (s.group.recv([out], previous, 0), s.group.send([x], following, 0)):
            work.wait()

    return Workload(call, out, s.values(previous))


def _barrier(s: Setting) -> Workload:
    return Workload(lambda: dist.barrier(s.group), torch.empty(0), None)


class Operation(NamedTuple):
    make: Callable[[Setting], Workload]
    # For n ranks, as nccl-tests counts them: the parts in the operation's size, and what turns
    # algorithm bandwidth into bus bandwidth.
    parts: Callable[[int], int] = lambda n: n
    bus_factor: Callable[[int], float] = lambda n: (n - 1) / n


OPERATIONS = {
    "all_reduce": Operation(_all_reduce, lambda n: 1, lambda n: 2 * (n - 1) / n),
    "all_gather": Operation(_all_gather),
    "reduce_scatter": Operation(_reduce_scatter),
    "broadcast": Operation(_broadcast, lambda n: 1, lambda n: 1),
    "reduce": Operation(_reduce, lambda n: 1, lambda n: 1),
    "gather": Operation(_gather),
    "scatter": Operation(_scatter),
    "all_to_all": Operation(_all_to_all),
    "send_recv": Operation(_send_recv, lambda n: 1, lambda n: 1),
    "barrier": Operation(_barrier, lambda n: 0),
}
