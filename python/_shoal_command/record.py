"""Reads a group's call record, whose layout is in collectives/group/record_layout.h.

It only reads, and takes no lock. The ranks go on writing meanwhile, so everything is read twice,
and an entry of the first reading counts only if the second finds the same call there.
"""

import fcntl
import json
import os
import struct
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from _shoal_command import processes

_FORMAT = 1
_HEADER = struct.Struct("=5Q88x")
_RANK = struct.Struct("=3Q32xq6I168s256s512s")
_ENTRY = struct.Struct("=Q24s2q3B5xQ")
_FORWARDED_ENTRY = struct.Struct("=Q24sqQ16x")
_SIGNATURE = struct.Struct("=4BiQq")
_FLOCK = struct.Struct("hhqqi4x")
_COLLECTIVES, _MESSAGES, _FORWARDED = 64, 128, 1024
_LOCKED, _LEFT = 1, 2
_MAIN_THREAD = 1
_REFUSED = 1
_NO_CALL = 4
_STATES = ("running", "done", "failed")

# Shoal's own messages have tags that a program can't pass.
_BARRIER_TAG = 1 << 32

Presence = Literal["running", "stopped", "dead", "left"]


class UnreadableRecord(Exception):
    """It is of another version of Shoal, or damaged."""


@dataclass
class Call:
    """A collective or a message. Times are seconds on the monotonic clock."""

    kind: Literal["collective", "message"]
    operation: str
    text: str  # As in "all_reduce(1234 x float32)".
    number: int
    state: str  # One of _STATES, or "forwarded".
    began: float
    ended: float | None
    route: str | None
    peer: int | None  # Of a message, in the group's numbers. None for a receive from any rank.
    blocking: bool  # Whether a thread of the program's is known to be waiting for it.
    blocks_main: bool  # Whether that is its main thread.
    since: float  # When that thread began to wait for a message, and otherwise `began`.
    tag: int
    order: tuple[float, ...]


@dataclass
class Rank:
    number: int  # In its group.
    global_rank: int
    pid: int
    presence: Presence
    joined: float
    collectives: int  # How many have begun.
    calls: list[Call]  # Oldest first.
    pending: list[Call]  # Those that are running. One that a thread is blocked on comes first.
    last_active: float
    moving: bool  # It began calls while it was being read.
    forgot_forwarded: bool  # Some of its forwarded calls are no longer in `calls`.
    queued: int
    waiters: int  # Threads that are blocked until a started collective ends.
    unlisted: int
    late: list[int]
    waited_for: list[float]  # By the group's numbers.


@dataclass
class Machine:
    name: str
    ranks: list[int]  # In the group's numbers.


@dataclass
class Group:
    id: int
    name: str
    failure: str
    machines: list[Machine]
    home: Machine
    global_ranks: list[int]
    ranks: dict[int, Rank]  # Those of this machine.


def read_group(descriptor: int, holders: Container[int], depth: int) -> Group | None:
    """None if the group is still forming.

    `holders` are the processes that have the record open. Of the collectives and of the messages
    that a rank has ended, only the last `depth` are read.
    """
    try:
        version, region_bytes, json_offset, json_bytes, forwarded_offset = _HEADER.unpack(
            os.pread(descriptor, _HEADER.size, 0)
        )
        if version == 0:
            return None
        if version != _FORMAT or max(region_bytes, json_bytes) > os.fstat(descriptor).st_size:
            raise UnreadableRecord
        about = json.loads(os.pread(descriptor, json_bytes, json_offset))
        reader = _Reader(descriptor, about, region_bytes, forwarded_offset, holders, depth)
        return reader.read()
    except (ArithmeticError, LookupError, TypeError, ValueError, struct.error) as error:
        raise UnreadableRecord from error


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="backslashreplace")


class _Reader:
    def __init__(
        self,
        descriptor: int,
        about: dict[str, Any],
        region_bytes: int,
        forwarded_offset: int,
        holders: Container[int],
        depth: int,
    ) -> None:
        self._descriptor = descriptor
        self._about = about
        self._region_bytes = region_bytes
        self._forwarded_offset = forwarded_offset
        self._holders = holders
        self._depth = depth
        self._descriptions: dict[bytes, tuple[str, str, int | None]] = {}
        machines = []
        global_ranks: dict[int, int] = {}
        for machine in about["machines"]:
            machines.append(Machine(_text(bytes.fromhex(machine["name_hex"])), machine["ranks"]))
            global_ranks.update(zip(machine["ranks"], machine["global_ranks"], strict=True))
        in_order = [int(global_ranks[number]) for number in range(len(global_ranks))]
        self._group = Group(about["id"], "", "", machines, machines[about["home"]], in_order, {})

    def read(self) -> Group | None:
        for index, number in enumerate(self._group.home.ranks):
            if rank := self._read_rank(index, number):
                self._group.ranks[number] = rank
        return self._group if self._group.ranks else None

    def _read_twice(self, size: int, offset: int) -> tuple[bytes, bytes]:
        return os.pread(self._descriptor, size, offset), os.pread(self._descriptor, size, offset)

    def _read_rank(self, index: int, number: int) -> Rank | None:
        offset = _HEADER.size + index * self._region_bytes
        first, second = self._read_twice(self._region_bytes, offset)
        *counts, joined, pid, flags, queued, waiters, unlisted, late_count, late, name, failure = (
            _RANK.unpack_from(second)
        )
        if pid == 0:
            return None
        group = self._group
        group.name = group.name or _text(name)
        group.failure = group.failure or _text(failure)
        size = len(group.global_ranks)
        earlier_counts = list(_RANK.unpack_from(first)[:3])
        end = _RANK.size + (_COLLECTIVES + _MESSAGES) * _ENTRY.size
        entries = list(_ENTRY.iter_unpack(first[_RANK.size : end]))
        later = list(_ENTRY.iter_unpack(second[_RANK.size : end]))
        calls = list(self._host_calls(entries, later, earlier_counts, waiters))
        if counts[2] > 0:
            calls += self._forwarded_calls(index)
        calls.sort(key=lambda call: call.order)
        pending = [call for call in calls if call.state == "running"]
        last_end = max(joined, *(entry[3] for entry in entries)) / 1e9
        pid, presence = self._presence(index, pid, flags, offset)
        return Rank(
            number=number,
            global_rank=group.global_ranks[number],
            pid=pid,
            presence=presence,
            joined=joined / 1e9,
            collectives=counts[0],
            calls=calls,
            pending=sorted(pending, key=lambda call: (not call.blocking, call.kind == "message")),
            last_active=max(last_end, calls[-1].began) if calls else last_end,
            moving=earlier_counts != counts,
            forgot_forwarded=counts[2] >= _FORWARDED,
            queued=queued,
            waiters=waiters,
            unlisted=unlisted,
            late=[rank for rank in memoryview(late).cast("i")[:late_count] if 0 <= rank < size],
            waited_for=[time / 1e9 for time in struct.unpack_from(f"={size}q", second, end)],
        )

    def _presence(self, index: int, pid: int, flags: int, offset: int) -> tuple[int, Presence]:
        """Also gives the pid as this namespace knows it."""
        query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, index, 1, 0)
        kind, *_, holder = _FLOCK.unpack(fcntl.fcntl(self._descriptor, fcntl.F_GETLK, query))
        if kind != fcntl.F_UNLCK:
            pid = holder if holder > 0 else pid
        # A rank that leaves sets its flag, and then gives up its lock.
        elif _RANK.unpack(os.pread(self._descriptor, _RANK.size, offset))[5] & _LEFT:
            return pid, "left"
        elif not processes.is_alive(pid) or (flags & _LOCKED and pid not in self._holders):
            return pid, "dead"
        return pid, "left" if flags & _LEFT else "stopped" if processes.is_stopped(
            pid
        ) else "running"

    def _host_calls(
        self, entries: list[Any], later: list[Any], counts: list[int], waiters: int
    ) -> Iterator[Call]:
        for index, entry in enumerate(entries):
            number, signature, began, ended, state, route, awaited, after = entry
            collective = index < _COLLECTIVES
            if state != 0 and number <= counts[0 if collective else 1] - self._depth:
                continue
            if number == 0 or later[index][0] != number:
                continue
            operation, text, peer = self._describe(signature)
            yield Call(
                kind="collective" if collective else "message",
                operation=operation,
                text=text,
                number=number,
                state=_STATES[state],
                began=began / 1e9,
                ended=max(began, ended) / 1e9 if state else None,
                route=self._about["routes"][route] if collective and state == 1 else None,
                peer=peer,
                blocking=state == 0 and bool(awaited or (collective and waiters)),
                blocks_main=awaited == _MAIN_THREAD or (collective and waiters >= 1 << 16),
                since=(max(began, ended) if awaited and not collective else began) / 1e9,
                tag=_SIGNATURE.unpack(signature)[-1],
                order=(began, 0, number, 0) if collective else (began, 0, after, number),
            )

    def _forwarded_calls(self, index: int) -> Iterator[Call]:
        size = _FORWARDED * _FORWARDED_ENTRY.size
        readings = self._read_twice(size, self._forwarded_offset + index * size)
        for earlier, entry in zip(*map(_FORWARDED_ENTRY.iter_unpack, readings), strict=True):
            position, signature, began, number_and_flags = entry
            if position == 0 or earlier != entry or number_and_flags & _NO_CALL:
                continue
            operation, text, peer = self._describe(signature)
            yield Call(
                kind="message" if operation in ("send", "recv") else "collective",
                operation=operation,
                text=text,
                number=number_and_flags >> 8,
                state="forwarded",
                began=began / 1e9,
                ended=None,
                route="nccl",
                peer=peer,
                blocking=False,
                blocks_main=False,
                since=began / 1e9,
                tag=0,
                order=(began, 1, position, 0),
            )

    def _describe(self, signature: bytes) -> tuple[str, str, int | None]:
        """The operation, the call in words, and a message's peer."""
        if signature not in self._descriptions:
            self._descriptions[signature] = self._describe_anew(*_SIGNATURE.unpack(signature))
        return self._descriptions[signature]

    def _describe_anew(
        self, code: int, dtype: int, op: int, flags: int, root: int, size: int, tag: int
    ) -> tuple[str, str, int | None]:
        about, global_ranks = self._about, self._group.global_ranks
        name = str(about["operations"][code])
        if flags & _REFUSED:
            return name, f"{name}(bad arguments)", None
        if name == "barrier":
            return name, name, None
        words = [f"{size // about['dtype_bytes'][dtype]} x {about['dtypes'][dtype]}"]
        peer = root if 0 <= root < len(global_ranks) else None
        if name in ("send", "recv"):
            if tag == _BARRIER_TAG:
                return name, "monitored_barrier", peer
            who = "any rank" if peer is None else f"rank {global_ranks[peer]}"
            words[0] += f" to {who}" if name == "send" else f" from {who}"
            if 0 != tag < _BARRIER_TAG:
                words.append(f"tag {tag}")
            return name, f"{name}({', '.join(words)})", peer
        if name not in ("all_reduce", "reduce", "broadcast"):
            words[0] += " a rank"
        if "reduce" in name and op != 0:
            words.append(about["ops"][op])
        if name in ("reduce", "broadcast", "gather", "scatter") and peer is not None:
            words.append(f"root {global_ranks[peer]}")
        return name, f"{name}({', '.join(words)})", None
