"""Finds this user's processes, and the call records that they hold, in /proc."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

_RECORD = "/memfd:shoal-record (deleted)"


def find_records() -> list[dict[int, str]]:
    """For each record, the processes that hold it and the path of their descriptor."""
    records: dict[int, dict[int, str]] = {}
    user = os.geteuid()
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            if os.stat(f"/proc/{name}").st_uid != user:
                continue
            descriptors = os.listdir(f"/proc/{name}/fd")
        except OSError:
            continue
        for descriptor in descriptors:
            path = f"/proc/{name}/fd/{descriptor}"
            with contextlib.suppress(OSError):
                if os.readlink(path) == _RECORD:
                    records.setdefault(os.stat(path).st_ino, {})[int(name)] = path
    return list(records.values())


@contextlib.contextmanager
def open_record(path: str) -> Iterator[int]:
    """A read-only descriptor for the record at `path`."""
    # The job may have reused the number for a pipe or a device, which even opening could disturb.
    handle = os.open(path, os.O_PATH)
    try:
        if os.readlink(f"/proc/self/fd/{handle}") != _RECORD:
            raise FileNotFoundError(path)
        descriptor = os.open(f"/proc/self/fd/{handle}", os.O_RDONLY)
    finally:
        os.close(handle)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _stat(pid: int) -> list[bytes]:
    """The fields that follow the name. A process that is gone has the state X."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split() or [b"X", b"0"]
    except OSError:
        return [b"X", b"0"]


def is_alive(pid: int) -> bool:
    return _stat(pid)[0] not in (b"X", b"Z")


def is_stopped(pid: int) -> bool:
    """By a signal or by a debugger."""
    return _stat(pid)[0] in (b"T", b"t")


def lineage(pid: int) -> list[int]:
    """`pid`, its parent, and so on."""
    pids = [pid]
    while (parent := int(_stat(pids[-1])[1])) > 0 and parent not in pids:
        pids.append(parent)
    return pids


def most_records(pid: int) -> float:
    """How many records a process keeps a descriptor for: see record_memory.cc."""
    try:
        return resource.prlimit(pid, resource.RLIMIT_NOFILE)[0] // 16
    except OSError:
        return math.inf


def network_of(pid: int) -> str:
    """Ranks in different network namespaces are on different machines, as far as Shoal can tell."""
    try:
        return os.readlink(f"/proc/{pid}/ns/net")
    except OSError:
        return ""
