"""Makes the dumps of torch's flight recorder show Shoal's calls, as they would show Gloo's.

A process that has made no call through Shoal gets torch's dumps unchanged.
"""

import functools
import heapq
import json
import os
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

from torch._C import _distributed_c10d

from shoal._extension import _C

_Dump = dict[str, Any]


def install() -> None:
    c10d: Any = _distributed_c10d
    if hasattr(c10d, "_dump_fr_trace_file") and "backend" in c10d._dump_fr_trace.__doc__:
        _default_to_shoal(c10d)
    elif hasattr(c10d, "_dump_fr_trace"):
        _add_own_log(c10d)


def _default_to_shoal(c10d: Any) -> None:
    """Newer torch has a recorder for each backend, and dumps Gloo's unless told otherwise."""
    dump_json = c10d._dump_fr_trace_json

    def has_groups(backend: str) -> bool:
        return bool(json.loads(dump_json(includeCollectives=False, backend=backend))["pg_config"])

    def wrap(original: Callable[..., Any], position: int) -> Callable[..., Any]:
        @functools.wraps(original)
        def dump(*args: Any, **kwargs: Any) -> Any:
            chosen = len(args) > position or "backend" in kwargs
            if not chosen and not has_groups("gloo") and has_groups("shoal"):
                kwargs["backend"] = "shoal"
            return original(*args, **kwargs)

        return dump

    c10d._dump_fr_trace = wrap(c10d._dump_fr_trace, 3)
    c10d._dump_fr_trace_json = wrap(dump_json, 2)
    c10d._dump_fr_trace_file = wrap(c10d._dump_fr_trace_file, 4)


def _add_own_log(c10d: Any) -> None:
    """Older torch records Gloo alone, so the extension keeps a log: see flight_log.h."""
    dump_pickle, dump_json = c10d._dump_fr_trace, c10d._dump_fr_trace_json

    @functools.wraps(dump_pickle)
    def _dump_fr_trace(
        includeCollectives: bool | None = None,
        includeStackTraces: bool | None = None,
        onlyActive: bool | None = None,
    ) -> bytes:
        original: bytes = dump_pickle(includeCollectives, includeStackTraces, onlyActive)
        own = _own_dump(frames=includeStackTraces is not False)
        if not own["entries"]:
            return original
        merged = _merge(pickle.loads(original), own, includeCollectives, onlyActive)
        return pickle.dumps(merged, protocol=2)

    @functools.wraps(dump_json)
    def _dump_fr_trace_json(
        includeCollectives: bool | None = None, onlyActive: bool | None = None
    ) -> bytes:
        original: bytes = dump_json(includeCollectives, onlyActive)
        own = _own_dump(frames=False)
        if not own["entries"]:
            return original
        # Torch's JSON has 0 for a time that is not known, and strings in a group's status.
        own["entries"] = [{k: 0 if v is None else v for k, v in e.items()} for e in own["entries"]]
        own["pg_status"] = [{k: str(v) for k, v in status.items()} for status in own["pg_status"]]
        return json.dumps(
            _merge(json.loads(original), own, includeCollectives, onlyActive)
        ).encode()

    c10d._dump_fr_trace, c10d._dump_fr_trace_json = _dump_fr_trace, _dump_fr_trace_json


def _own_dump(frames: bool) -> _Dump:
    """Shoal's log in torch's terms, with groups numbered from 0 and their status in a list."""
    groups, calls = _C.flight_log(frames)
    now = time.time_ns()
    threads = {thread.ident: thread.native_id for thread in threading.enumerate()}
    thread_name = functools.cache(lambda ident: _thread_name(threads.get(ident)))
    stages = ("enqueued", "started", "completed")
    statuses = [{f"last_{stage}_collective": -1 for stage in stages} for _ in groups]
    entries = []
    for group, operation, number, call, began, timeout, done, thread, ins, outs, stack in calls:
        statuses[group]["last_enqueued_collective"] = call
        if done:
            statuses[group]["last_completed_collective"] = call
        entry = {
            "pg_id": group,
            "process_group": groups[group][:2],
            "thread_name": thread_name(thread),
            "thread_id": str(thread),
            "collective_seq_id": number,
            "p2p_seq_id": 0,
            "op_id": call,
            # This torch's torchfrtrace refuses the name of any backend that it does not know.
            "profiling_name": f"gloo:{operation}",
            "time_created_ns": began,
            "input_sizes": [sizes for _, sizes in ins],
            "input_dtypes": [dtype for dtype, _ in ins],
            "output_sizes": [sizes for _, sizes in outs],
            "output_dtypes": [dtype for dtype, _ in outs],
            "state": "completed" if done else "scheduled",
            "time_discovered_started_ns": now if done else None,
            "time_discovered_completed_ns": now if done else None,
            "retired": done,
            "timeout_ms": timeout,
            "is_p2p": False,
        }
        if frames:
            entry["frames"] = [{"name": n, "filename": f, "line": line} for n, f, line in stack]
        entries.append(entry)
    config = {name: {"name": name, "desc": text, "ranks": str(r)} for name, text, r in groups}
    return {"entries": entries, "pg_config": config, "pg_status": statuses}


def _thread_name(native_id: int | None) -> str:
    try:
        with open(f"/proc/self/task/{native_id}/comm", "rb") as file:
            return os.fsdecode(file.read().strip())
    except OSError:
        return ""


def _merge(dump: _Dump, own: _Dump, entries: bool | None, only_active: bool | None) -> _Dump:
    dump["pg_config"] = (dump.get("pg_config") or {}) | own["pg_config"]
    statuses = dump["pg_status"] = dump.get("pg_status") or {}
    first_id = max(map(int, statuses), default=-1) + 1
    statuses.update({str(first_id + i): status for i, status in enumerate(own["pg_status"])})
    if entries is not False:
        ours = [
            entry | {"pg_id": first_id + entry["pg_id"]}
            for entry in own["entries"]
            if not (only_active and entry["retired"])
        ]
        both = heapq.merge(dump.get("entries", []), ours, key=lambda e: e["time_created_ns"])
        dump["entries"] = [entry | {"record_id": index} for index, entry in enumerate(both)]
    return dump
