"""Tensors that the ranks of a group share, one copy on each machine.

The ranks that can reach each other's memory follow one of them, their *holder*, which allocates the
tensor and sends each a ticket. Each step ends in an exchange of results, so that whatever goes
wrong on one rank is raised on all, and none is left waiting.
"""

import operator
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from shoal._extension import _C
from shoal._tensors import CPU, Shape, as_dtype, as_shape

_Result = TypeVar("_Result")

# Bounds the scratch space of the ranks that take part in a broadcast and keep nothing.
_BROADCAST_BYTES = 16 << 20


def shared_tensor(
    shape: Shape, dtype: torch.dtype = torch.float32, group: dist.ProcessGroup | None = None
) -> torch.Tensor:
    """Returns a tensor of zeros whose memory all the group's ranks on this machine share.

    Every rank of the group must call it, with the same arguments. Order writes and reads of the
    tensor yourself, as with `dist.barrier`.

    Raises:
        RuntimeError: On every rank, if the ranks disagree or any of them fails.
    """
    call = _Call("shared_tensor", group)
    layout, holders = call.agree(lambda: _Request(as_shape(shape), as_dtype(dtype), rank=0))
    return call.hand_out(holders, lambda: _allocate(layout).zero_())


def call_once_and_share(
    func: Callable[[], torch.Tensor],
    shape: Shape | None = None,
    dtype: torch.dtype | None = None,
    rank: int = 0,
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """Calls `func` on one rank, and returns its result on all, in one copy for each machine.

    Every rank of the group must call it, with the same `shape`, `dtype` and `rank`. The others wait
    for `func` for as long as the group's timeout.

    Args:
        func: Takes no arguments, and returns a dense tensor, which is copied.
        shape: If given, the shape that the result must have.
        dtype: If given, the type to convert the result to.
        rank: The rank within `group` that calls `func`.
        group: By default, the world.

    Raises:
        RuntimeError: On every rank, with the cause, if `func` raises or returns anything else, if
            the ranks disagree, or if any of them fails.
    """
    call = _Call("call_once_and_share", group)
    request, holders = call.agree(
        lambda: _Request(
            None if shape is None else as_shape(shape),
            None if dtype is None else as_dtype(dtype),
            operator.index(rank),
        )
    )
    computed: list[torch.Tensor] = []

    def compute() -> _Request | None:
        if call.rank != request.rank:
            return None
        value = func()
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"func returned {type(value).__name__}, not a tensor")
        if request.shape not in (None, value.shape):
            raise ValueError(f"func returned shape {tuple(value.shape)}, not {request.shape}")
        layout = _Request(tuple(value.shape), request.dtype or value.dtype, request.rank)
        computed.append(_allocate(layout).copy_(value.detach()))
        return layout

    layout = call.exchange(compute)[request.rank]
    assert layout is not None
    tensor = call.hand_out(holders, lambda: computed[0] if computed else _allocate(layout))
    if len(set(holders)) > 1:
        call.broadcast(tensor, request.rank, keep=call.rank in holders)
    return tensor


class _Request(NamedTuple):
    shape: tuple[int, ...] | None
    dtype: torch.dtype | None
    rank: int


def _allocate(layout: _Request) -> torch.Tensor:
    return _C.empty_shared(as_shape(layout.shape), as_dtype(layout.dtype), CPU, False)


class _Call:
    """One rank's side of one call."""

    def __init__(self, name: str, group: dist.ProcessGroup | None) -> None:
        self._name = name
        self._group = group
        self.rank = dist.get_rank(group)
        if self.rank < 0:
            raise ValueError(f"{name} was called by a process that is not in the group")
        self._size = dist.get_world_size(group)

    def exchange(self, step: Callable[[], _Result]) -> list[_Result]:
        """Returns each rank's result of `step`, or raises on all if it raised on any."""
        cause = None
        try:
            outcome: tuple[_Result | None, str | None] = step(), None
        except BaseException as error:
            cause = error
            outcome = None, traceback.format_exc()
        outcomes: list[Any] = [None] * self._size
        dist.all_gather_object(outcomes, outcome, group=self._group)
        if cause is not None and not isinstance(cause, Exception):
            raise cause
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise RuntimeError(f"{self._name} failed on rank {rank}:\n{failure}") from cause
        return [result for result, _ in outcomes]

    def agree(self, parse: Callable[[], _Request]) -> tuple[_Request, list[int]]:
        """Returns the request that all have made, and each rank's holder."""
        greetings = self.exchange(lambda: ((self._name, parse()), _C.own_address()))
        calls, addresses = zip(*greetings, strict=True)
        if len(set(calls)) > 1:
            accounts = (
                f"rank {rank} called {name} with shape {shape}, dtype {dtype}, rank {source}"
                for rank, (name, (shape, dtype, source)) in enumerate(calls)
            )
            raise RuntimeError("the ranks disagree: " + "; ".join(accounts))
        request: _Request = calls[0][1]
        if not 0 <= request.rank < self._size:
            raise ValueError(f"{self._name}: a group of {self._size} has no rank {request.rank}")
        candidates = [request.rank, *range(self._size)]
        return request, self.exchange(
            lambda: next(rank for rank in candidates if _C.can_reach(addresses[rank]))
        )

    def hand_out(self, holders: list[int], make: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Returns the tensor that this rank's holder makes."""
        mine: list[torch.Tensor] = []

        def send() -> dict[int, Any]:
            if self.rank not in holders:
                return {}
            mine.append(make())
            followers = (rank for rank, holder in enumerate(holders) if holder == self.rank)
            return {rank: _C.send_tensor(mine[0]) for rank in followers if rank != self.rank}

        def receive() -> None:
            if self.rank in tickets:
                mine.append(_C.receive_tensor(*tickets[self.rank]))

        tickets = self.exchange(send)[holders[self.rank]]
        self.exchange(receive)  # This also keeps each holder here until its tickets are used.
        return mine[-1]

    def broadcast(self, tensor: torch.Tensor, source: int, keep: bool) -> None:
        """Fills the tensor, on the ranks that `keep` it, with that of rank `source`."""
        if tensor.numel() == 0:
            return
        for part in tensor.view(-1).view(torch.uint8).split(_BROADCAST_BYTES):  # type: ignore[no-untyped-call]
            buffer = part if keep else torch.empty_like(part)
            dist.broadcast(buffer, group=self._group, group_src=source)
        self.exchange(lambda: None)  # A follower may have finished before its holder.
