"""What `shoal status` says about a job, as plain data. It is printed as JSON, or as tables."""

from collections.abc import Iterable
from typing import Any

from _shoal_command import processes
from _shoal_command.jobs import Job, Wait
from _shoal_command.record import Call, Group, Rank

Json = dict[str, Any]

_MOST_NAMES = 16


def report(job: Job, history: int) -> Json:
    """With each rank's last `history` calls, unless that is 0."""
    return _Reporter(job, history).job()


def duration(seconds: float) -> str:
    seconds = max(seconds, 0)
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _ranks(ranks: Iterable[int]) -> str:
    """As in "rank 1", or "ranks 0, 2 and 3"."""
    names = [str(rank) for rank in sorted(set(ranks))]
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES - 1 :] = [f"{len(names) - _MOST_NAMES + 1} more"]
    return (
        f"rank {names[0]}" if len(names) == 1 else f"ranks {', '.join(names[:-1])} and {names[-1]}"
    )


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _name(group: Group) -> str:
    return "default" if group.name == "default_pg" else group.name


def _title(group: Group) -> str:
    return f'group "{_name(group)}"' if group.name else "another group"


class _Reporter:
    def __init__(self, job: Job, history: int) -> None:
        self._job = job
        self._history = history
        self._memberships: dict[int, list[tuple[Group, Rank]]] = {}
        for group in job.groups:
            for rank in group.ranks.values():
                self._memberships.setdefault(rank.pid, []).append((group, rank))

    def job(self) -> Json:
        return {
            "pid": self._job.pid,
            "groups": [self._group(group) for group in self._job.groups],
            "cycles": [self._cycle(cycle) for cycle in self._job.cycles],
            "may_have_more_groups": any(
                len(groups) >= processes.most_records(pid)
                for pid, groups in self._memberships.items()
            ),
        }

    def _age(self, time: float) -> float:
        return round(max(self._job.now - time, 0), 3)

    def _group(self, group: Group) -> Json:
        waits = [wait for wait in self._job.waits if wait.group is group]
        blame = self._blame(group, waits)
        ranks = [group.ranks[number] for number in sorted(group.ranks)]
        return {
            "name": _name(group),
            "size": len(group.global_ranks),
            "machines": [
                {
                    "name": machine.name,
                    "ranks": [group.global_ranks[number] for number in machine.ranks],
                    "here": any(number in group.ranks for number in machine.ranks),
                }
                for machine in group.machines
            ],
            "failure": group.failure or None,
            "ranks": [
                self._rank(group, rank, [wait for wait in waits if wait.rank is rank], blame)
                for rank in ranks
            ],
            "findings": self._findings(group, waits),
        }

    def _blame(self, group: Group, waits: list[Wait]) -> list[float]:
        """The seconds that this machine's ranks have waited for each, or are still waiting."""
        columns = zip(*(rank.waited_for for rank in group.ranks.values()), strict=True)
        blame = [sum(column) for column in columns]
        for wait in waits:
            if wait.call.blocking or wait.call.kind == "collective":
                for number in wait.late:
                    blame[number] += self._age(wait.call.since) / len(wait.late)
        return blame

    def _rank(self, group: Group, rank: Rank, waits: list[Wait], blame: list[float]) -> Json:
        forwarded = [wait.call for wait in waits if wait.call.state == "forwarded"]
        pending = rank.pending + forwarded
        late = {id(wait.call): [group.global_ranks[n] for n in wait.late] for wait in waits}
        result = {
            "rank": rank.global_rank,
            "group_rank": rank.number,
            "pid": rank.pid,
            "process": rank.presence,
            "state": self._state(group, rank, pending),
            "call": rank.collectives,
            "queued": rank.queued,
            "pending": [
                self._call(group, call)
                | {"blocked": call.blocking, "waiting_for": late.get(id(call), [])}
                for call in pending
            ],
            "pending_unlisted": rank.unlisted,
            "waited_for_seconds": round(blame[rank.number], 6),
            "waited_for_share": round(blame[rank.number] / sum(blame), 4) if any(blame) else 0,
        }
        if self._history:
            result["history"] = [self._call(group, call) for call in rank.calls[-self._history :]]
        return result

    def _call(self, group: Group, call: Call) -> Json:
        numbered = call.kind == "collective"
        return {
            "call": call.number if numbered else None,
            "operation": call.operation,
            "description": call.text,
            "peer": None if call.peer is None else group.global_ranks[call.peer],
            "state": call.state,
            "route": call.route,
            "age_seconds": self._age(call.began),
            "seconds": None if call.ended is None else round(call.ended - call.began, 3),
        }

    def _elsewhere(self, group: Group, rank: Rank) -> tuple[Group, Call] | None:
        """The call of another group in which the process of `rank` is blocked."""
        for other, member in self._memberships[rank.pid]:
            calls = member.pending if other is not group else []
            if calls and calls[0].blocking:
                return other, calls[0]
        return None

    def _state(self, group: Group, rank: Rank, pending: list[Call]) -> str:
        if rank.presence == "left":
            return "left the group"
        call = pending[0] if pending else None
        inside = call and call.state == "running" and (call.kind == "collective" or call.blocking)
        if rank.presence == "dead":
            return f"dead, was in {call.text}" if call and inside else "dead"
        elsewhere = None if call and call.blocking else self._elsewhere(group, rank)
        if elsewhere:
            words = [f"in {_title(elsewhere[0])} {duration(self._age(elsewhere[1].since))}"]
        elif call and inside:
            words = [f"in {call.text} {duration(self._age(call.since))}"]
        elif call and call.state == "forwarded":
            words = [f"{call.text} on NCCL {duration(self._age(call.began))}"]
        elif rank.moving:
            words = ["making calls"]
        elif rank.waiters > 0:
            words = ["waiting for a started call"]
        else:
            last = max(member.last_active for _, member in self._memberships[rank.pid])
            words = [f"outside Shoal {duration(self._age(last))}"]
        shown = call and not elsewhere and (inside or call.state == "forwarded")
        if more := len(pending) - bool(shown) + rank.unlisted:
            words.append(f"{more} {'more ' if shown else ''}pending")
        if rank.queued:
            words.append(f"{rank.queued} queued")
        return ", ".join(["stopped", *words] if rank.presence == "stopped" else words)

    def _findings(self, group: Group, waits: list[Wait]) -> list[str]:
        findings = [f"the group has failed: {group.failure}"] if group.failure else []
        # Ranks that wait for the same ranks in the same way share a sentence.
        waiters: dict[tuple[tuple[int, ...], bool], list[int]] = {}
        posted = []
        for wait in waits:
            forwarded = wait.call.state == "forwarded"
            if wait.call.blocking or forwarded or wait.call.kind == "collective":
                waiters.setdefault((tuple(wait.late), forwarded), []).append(wait.rank.global_rank)
            else:
                age = duration(self._age(wait.call.began))
                posted.append(f"rank {wait.rank.global_rank} posted {wait.call.text} {age} ago")
        for (late, forwarded), ranks in waiters.items():
            verb = "is" if len(set(ranks)) == 1 else "are"
            where = " on NCCL" if forwarded else ""
            findings.append(
                f"{_ranks(ranks)} {verb} waiting{where} for {self._who(group, late, forwarded)}"
            )
        named = {late[0] for late, _ in waiters if len(late) == 1}
        awaited = {number for late, _ in waiters for number in late}
        others = [
            f"rank {rank.global_rank} {self._doing(group, rank, False)}"
            for number, rank in sorted(group.ranks.items())
            if number not in named and (number in awaited or rank.presence in ("stopped", "dead"))
        ]
        for texts in (others, posted):
            findings += texts[:_MOST_NAMES]
            if len(texts) > _MOST_NAMES:
                findings.append(f"{len(texts) - _MOST_NAMES} more like these are left out")
        return [_sentence(finding) for finding in findings]

    def _who(self, group: Group, late: tuple[int, ...], forwarded: bool) -> str:
        if not late:
            return "a message from any rank"
        here = [group.ranks[number] for number in late if number in group.ranks]
        if len(late) == 1 and here:
            return f"rank {here[0].global_rank}, which {self._doing(group, here[0], forwarded)}"
        parts = [_ranks(rank.global_rank for rank in here)] if here else []
        for machine in group.machines:
            if there := [n for n in machine.ranks if n in late and n not in group.ranks]:
                name = f'machine "{machine.name}"' if machine.name else "another machine"
                parts.append(f"{name} ({_ranks(group.global_ranks[n] for n in there)})")
        return " and ".join(parts)

    def _doing(self, group: Group, rank: Rank, forwarded: bool) -> str:
        """What follows "rank 1" in a sentence."""
        pending = rank.pending
        if rank.presence == "running":
            if pending and pending[0].blocking:
                return f"is in {pending[0].text}"
            if elsewhere := self._elsewhere(group, rank):
                return f"is in {elsewhere[1].text} of {_title(elsewhere[0])}"
        calls = [call for call in rank.calls if call.state == "forwarded"] if forwarded else []
        if not (calls := calls or rank.calls):
            last = "is making calls" if rank.moving else "has made no call in this group"
        else:
            call = calls[-1]
            what = f"call {call.number} ({call.text})" if call.kind == "collective" else call.text
            verb = {"done": "finished", "forwarded": "gave NCCL"}.get(call.state, "began")
            last = f"last {verb} {what}"
        prefix = {"stopped": "is stopped", "dead": "is dead", "left": "has left the group"}
        return f"{prefix[rank.presence]} and {last}" if rank.presence in prefix else last

    def _cycle(self, cycle: list[Wait]) -> Json:
        ranks = [wait.rank.global_rank for wait in cycle]
        steps = [
            f"rank {wait.rank.global_rank} waits for rank {following} in {wait.call.text}"
            + (f" of {_title(wait.group)}" if wait.group.name else "")
            for wait, following in zip(cycle, ranks[1:] + ranks[:1], strict=True)
        ]
        how = "waits for itself" if len(cycle) == 1 else "wait for each other in a cycle"
        unsure = [wait.rank.global_rank for wait in cycle if not wait.call.blocks_main]
        if unsure:
            makes = "makes" if len(unsure) == 1 else "make"
            text = f"these calls can't end until {_ranks(unsure)} {makes} another"
        else:
            text = f"{_ranks(ranks)} {how}, which is a deadlock"
        return {
            "ranks": ranks,
            "blocked": not unsure,
            "finding": _sentence(f"{text}: {'; '.join(steps)}"),
        }
