"""Storages over memory that maps a file, as those of `numpy.memmap` and `SharedMemory` do.

Moving one would part it from its file without a word, so the receiver maps the same file.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import stat
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class Mapping(NamedTuple):
    """Where an address lies in a file. The kernel counts anonymous shared memory as one."""

    path: bytes
    inode: int
    offset: int
    writable: bool
    shared: bool


def mapping_at(address: int) -> Mapping | None:
    """Returns None for ordinary private memory, or if the system does not say."""
    with contextlib.suppress(FileNotFoundError), open("/proc/self/maps", "rb") as lines:
        for line in lines:  # In order of address, with the heap near the start.
            span, rest = line.split(maxsplit=1)
            start, end = span.split(b"-")
            if address < int(end, 16):
                modes, offset, _, inode, *path = rest.rstrip(b"\n").split(maxsplit=4)
                inside = address - int(start, 16)
                if inside < 0 or (inode == b"0" and b"s" not in modes):
                    break
                position = int(offset, 16) + inside
                return Mapping(b"".join(path), int(inode), position, b"w" in modes, b"s" in modes)
    return None


def reduce_mapping(
    mapping: Mapping, size: int, send_descriptor: Callable[[int], object]
) -> tuple[Callable[..., torch.UntypedStorage], tuple[Any, ...]] | None:
    """Says how another process maps `size` bytes of it. None if nothing here leads to the file."""
    place = mapping.offset, size, mapping.writable
    with contextlib.suppress(OSError):
        status = os.stat(mapping.path)
        if stat.S_ISREG(status.st_mode):
            return _map_named, (mapping.path, status.st_ino, *place)
    for name in os.listdir(b"/proc/self/fd"):  # A file that has no name may still be open.
        link = b"/proc/self/fd/" + name
        try:
            status = os.stat(link)
            if status.st_ino != mapping.inode or os.readlink(link) != mapping.path:
                continue
        except FileNotFoundError:
            continue
        if stat.S_ISREG(status.st_mode):
            return _map_unnamed, (send_descriptor(int(name)), status.st_ino, *place)
    return None


def _map_unnamed(sent: Any, *arguments: Any) -> torch.UntypedStorage:
    descriptor = sent.detach()
    try:
        return _map_named(b"/proc/self/fd/%d" % descriptor, *arguments)
    finally:
        os.close(descriptor)


def _map_named(
    path: bytes, inode: int, offset: int, size: int, writable: bool
) -> torch.UntypedStorage:
    try:
        with open(path, "r+b" if writable else "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if status.st_ino != inode or status.st_size < offset + size:
                raise OSError("it has been replaced or cut short")
            return _map(file.fileno(), offset, size, writable)
    except OSError as error:  # A pool's worker would take that for the end of its queue.
        raise RuntimeError(f"receiving a tensor that maps {os.fsdecode(path)}: {error}") from None


def _map(descriptor: int, offset: int, size: int, writable: bool) -> torch.UntypedStorage:
    """Unlike `mmap.mmap`, keeps no descriptor open, so a process can hold thousands."""
    skipped = offset % mmap.PAGESIZE
    length = skipped + size
    # Torch has no read-only tensors, so a write must not be a crash.
    flags = mmap.MAP_SHARED if writable else mmap.MAP_PRIVATE | _MAP_NORESERVE
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc().mmap(None, length, protection, flags, descriptor, offset - skipped)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_byte * size).from_address(address + skipped)
    weakref.finalize(memory, _libc().munmap, address, length).atexit = False
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    integer, pointer, size = ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.argtypes = pointer, size, integer, integer, integer, ctypes.c_long
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = pointer, size
    return libc
