"""Puts call records together into jobs, and works out who waits for whom."""

import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from _shoal_command import processes
from _shoal_command.record import Call, Group, Rank, UnreadableRecord, read_group

# Ranks are read one after another. Waits that are older than a tick of the record's clock were all
# going on when the reading began. A cycle must be older, as a rank takes time to wake.
_TICK_SECONDS = 0.01
_SETTLED_SECONDS = 0.1

_T = TypeVar("_T")


@dataclass
class Wait:
    """A call of `rank` that can't end until the ranks in `late` have acted."""

    group: Group
    rank: Rank
    call: Call
    late: list[int]  # In the group's numbers. Empty for a receive from any of several ranks.


@dataclass
class Job:
    """The groups of processes that are connected by being in a group together."""

    groups: list[Group]
    now: float
    waits: list[Wait] = field(init=False)
    cycles: list[list[Wait]] = field(init=False)

    def __post_init__(self) -> None:
        self.groups.sort(key=lambda group: min(rank.joined for rank in group.ranks.values()))
        waits = (wait for group in self.groups for wait in _waits_in(group))
        self.waits = [wait for wait in waits if wait.call.since < self.now - _TICK_SECONDS]
        self.cycles = _find_cycles(self.waits, self.now)

    @property
    def pid(self) -> int:
        """That of its first rank on this machine."""
        ranks = self.groups[0].ranks
        return ranks[min(ranks)].pid

    @property
    def pids(self) -> set[int]:
        return {rank.pid for group in self.groups for rank in group.ranks.values()}


def find_jobs(pid: int | None, depth: int) -> list[Job]:
    """This user's jobs, with each rank's last `depth` calls at least.

    With `pid`, only those of which it is a rank, or an ancestor of a rank.
    """
    records = processes.find_records()
    if pid is not None and processes.is_alive(pid):
        chosen = [
            related
            for related in _connected((set(holders), holders) for holders in records)
            if _includes(set().union(*related), pid)
        ]
        # Ranks that use Gloo alone share no record. Only reading theirs shows their job.
        if all(len(holders) > 1 for related in chosen for holders in related):
            records = [holders for related in chosen for holders in related]
    now = time.monotonic()
    groups = _read_groups(records, depth)
    members = (({rank.pid for rank in group.ranks.values()}, group) for group in groups)
    jobs = [Job(related, now) for related in _connected(members)]
    return sorted(
        (job for job in jobs if pid is None or _includes(job.pids, pid)), key=lambda job: job.pid
    )


def _includes(pids: set[int], pid: int) -> bool:
    return pid in pids or any(pid in processes.lineage(member) for member in pids)


def _connected(items: Iterable[tuple[set[int], _T]]) -> list[list[_T]]:
    """Sorts items into lists, so that any two which have a process in common are in one."""
    parts: list[tuple[set[int], list[_T]]] = []
    for pids, item in items:
        touching = [part for part in parts if part[0] & pids]
        parts = [part for part in parts if not part[0] & pids]
        merged = [other for _, others in touching for other in others]
        parts.append((pids.union(*(part[0] for part in touching)), [*merged, item]))
    return [members for _, members in parts]


def _read_groups(records: list[dict[int, str]], depth: int) -> list[Group]:
    groups: dict[tuple[int, str, str], Group] = {}
    for holders in records:
        group = _read_any(holders, depth)
        # A forked child can hold a record for long after its group has gone.
        ranks = group.ranks.values() if group else ()
        present = [rank for rank in ranks if rank.presence in ("running", "stopped")]
        if group is None or not present:
            continue
        # With SHOAL_ROUTE=gloo, each rank of a machine has a record of its own.
        key = group.id, group.home.name, processes.network_of(present[0].pid)
        groups.setdefault(key, group).ranks.update(group.ranks)
    return list(groups.values())


def _read_any(holders: dict[int, str], depth: int) -> Group | None:
    for pid, path in holders.items():
        try:
            with processes.open_record(path) as descriptor:
                return read_group(descriptor, holders, depth)
        except OSError:
            continue  # That process has just let go of it.
        except UnreadableRecord:
            print(
                f"shoal: process {pid} has a call record that this version of Shoal can't read",
                file=sys.stderr,
            )
            break
    return None


def _waits_in(group: Group) -> Iterator[Wait]:
    forwarded = {number: _last_forwarded(rank) for number, rank in group.ranks.items()}
    for rank in group.ranks.values():
        if rank.presence != "running":
            continue
        for call in rank.pending:
            if call.kind == "message":
                others = [n for n in range(len(group.global_ranks)) if n != rank.number]
                late = [call.peer] if call.peer is not None else others if len(others) == 1 else []
                if not _is_matched(group, rank, call):
                    yield Wait(group, rank, call, late)
            elif late := _late_for(group, rank, call):
                yield Wait(group, rank, call, late)
        yield from _forwarded_waits(group, rank, forwarded)


def _is_matched(group: Group, rank: Rank, message: Call) -> bool:
    """Whether a running rank has the other end of `message` pending, so that its data is moving."""
    return any(
        (other.kind, other.tag) == ("message", message.tag)
        and other.operation != message.operation
        and other.peer in (rank.number, None)
        for number in (group.ranks if message.peer is None else [message.peer])
        if (peer := group.ranks.get(number)) and peer.presence == "running"
        for other in peer.pending
    )


def _late_for(group: Group, rank: Rank, call: Call) -> list[int]:
    if late := [peer.number for peer in group.ranks.values() if peer.collectives < call.number]:
        return sorted(late)
    # All of this machine's ranks have begun the call. Its leader may wait for another machine.
    inside = [peer for peer in group.ranks.values() if peer.collectives == call.number]
    waiting = {peer.number for peer in inside if peer.late and peer.presence == "running"}
    noted = {number for peer in inside if peer.number in waiting for number in peer.late}
    halted = {peer.number for peer in inside if peer.presence in ("stopped", "dead")}
    return sorted((noted - waiting or halted) - {rank.number})


# None for collectives, and otherwise an operation and a peer.
_Sequence = tuple[str, int | None] | None


def _sequence_of(call: Call) -> _Sequence:
    return (call.operation, call.peer) if call.kind == "message" else None


def _last_forwarded(rank: Rank) -> dict[_Sequence, int]:
    return {_sequence_of(call): call.number for call in rank.calls if call.state == "forwarded"}


def _forwarded_waits(
    group: Group, rank: Rank, forwarded: dict[int, dict[_Sequence, int]]
) -> Iterator[Wait]:
    """The first call of each sequence that NCCL has been given here, but not on a peer."""

    def behind(peer: Rank, sequence: _Sequence, number: int) -> bool:
        last = forwarded[peer.number].get(sequence)
        return not peer.forgot_forwarded if last is None else last < number

    def late_for(call: Call) -> list[int]:
        if call.kind == "collective":
            return sorted(n for n, peer in group.ranks.items() if behind(peer, None, call.number))
        answer = "recv" if call.operation == "send" else "send", rank.number
        peer = None if call.peer is None else group.ranks.get(call.peer)
        return [peer.number] if peer and behind(peer, answer, call.number) else []

    sequences: dict[_Sequence, list[Call]] = {}
    for call in rank.calls:
        if call.state == "forwarded":
            sequences.setdefault(_sequence_of(call), []).append(call)
    for calls in sequences.values():
        if late_for(calls[-1]):
            first = next(filter(late_for, calls))
            yield Wait(group, rank, first, late_for(first))


def _find_cycles(waits: list[Wait], now: float) -> list[list[Wait]]:
    """Cycles that have no process in common. Those of blocked main threads come first."""
    settled = [
        wait
        for wait in waits
        # Programs post receives long before they need them.
        if wait.call.since < now - _SETTLED_SECONDS
        and (wait.call.blocking or wait.call.kind == "collective" or wait.call.state == "forwarded")
    ]
    cycles: list[list[Wait]] = []
    for candidates in ([wait for wait in settled if wait.call.blocks_main], settled):
        while True:
            taken = {wait.rank.pid for cycle in cycles for wait in cycle}
            cycle = _find_cycle([wait for wait in candidates if wait.rank.pid not in taken])
            if not cycle:
                break
            cycles.append(cycle)
    return cycles


def _find_cycle(waits: list[Wait]) -> list[Wait]:
    edges: dict[int, dict[int, Wait]] = {}
    for wait in sorted(waits, key=lambda wait: wait.rank.global_rank):
        for peer in filter(None, map(wait.group.ranks.get, wait.late)):
            # Ranks that are threads of one process can't be told apart across groups.
            if peer.pid != wait.rank.pid or peer is wait.rank:
                edges.setdefault(wait.rank.pid, {}).setdefault(peer.pid, wait)
    # Once those that lead nowhere are gone, every path runs into a cycle.
    while ends := [pid for pid, targets in edges.items() if not targets.keys() & edges.keys()]:
        for pid in ends:
            del edges[pid]
    path: dict[int, Wait] = {}
    current = next(iter(edges), None)
    while current is not None and current not in path:
        following = next(target for target in edges[current] if target in edges)
        path[current] = edges[current][following]
        current = following
    return list(path.values())[list(path).index(current) :] if current is not None else []
