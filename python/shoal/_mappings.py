"""Storages over memory that maps a file, as those of `numpy.memmap` and `SharedMemory` do.

One that is a process's argument stays where it is, and the child maps the same file. It is then
*anchored*: moving it later would part the two processes without a word.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import stat
import weakref
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

import torch

from shoal._datagrams import Descriptor

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)

# Further files go by name. A fork server passes a child 256 descriptors in all.
_MOST_OPEN_FILES = 64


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


class _File(Descriptor):
    """Leads to a file whatever becomes of its name. A child that is starting can be sent one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_file, (DupFd(self.number),)


class _Anchor(NamedTuple):
    mapping: Mapping
    file: _File | None


_anchors: weakref.WeakKeyDictionary[torch.UntypedStorage, _Anchor] = weakref.WeakKeyDictionary()
_files: weakref.WeakValueDictionary[tuple[bytes, int], _File] = weakref.WeakValueDictionary()


def anchor(storage: torch.UntypedStorage, mapping: Mapping, path: bytes | None = None) -> None:
    """Records that another process uses the storage's mapping, and holds on to its file."""
    key = mapping.path, mapping.inode
    file = _files.get(key)
    if file is None and len(_files) < _MOST_OPEN_FILES:
        with contextlib.suppress(OSError):
            if path := path or _path_to(mapping):
                # Closing any other kind of descriptor would drop the program's locks on the file.
                file = _files[key] = _File(os.open(path, os.O_PATH))
    _anchors[storage] = _Anchor(mapping, file)


def is_anchored(storage: torch.UntypedStorage) -> bool:
    """Returns whether the storage must stay in its mapping."""
    return storage in _anchors


def is_in_heap(storage: torch.UntypedStorage) -> bool:
    """Returns whether an anchored storage lies in `multiprocessing`'s heap, as a `RawArray` does.

    The process that allocated such a block reuses it as soon as it has dropped it.
    """
    return os.path.basename(_anchors[storage].mapping.path).startswith(b"pym-")


def reduce_anchored(
    storage: torch.UntypedStorage, send_descriptor: Callable[[int], object]
) -> tuple[Callable[..., torch.UntypedStorage], tuple[Any, ...]] | None:
    """Says how another process maps the storage, without reading it. None if there is no way."""
    mapping, file = _anchors[storage]
    starting = get_spawning_popen() is not None
    if is_in_heap(storage) and not starting:  # Nothing would keep the block for the receiver.
        return None
    place = mapping, storage.nbytes()
    if file is not None:
        return _map_open, (file if starting else send_descriptor(file.number), *place)
    if os.path.isfile(mapping.path):
        return _map_named, (mapping.path, os.stat(mapping.path).st_ino, *place)
    return None


def _path_to(mapping: Mapping) -> bytes | None:
    if os.path.isfile(mapping.path):
        return mapping.path
    for name in os.listdir(b"/proc/self/fd"):  # A file that has no name may still be open.
        link = b"/proc/self/fd/" + name
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(link)
            same = status.st_ino == mapping.inode and os.readlink(link) == mapping.path
            if same and stat.S_ISREG(status.st_mode):
                return link
    return None


def _receive_file(sent: Any) -> _File:
    try:
        return _File(sent.detach())
    except (OSError, EOFError) as error:  # A pool would take that for the end of its queue.
        raise RuntimeError(f"receiving a tensor that maps a file: {error!r}") from None


def _map_open(sent: Any, mapping: Mapping, size: int) -> torch.UntypedStorage:
    file = sent if isinstance(sent, _File) else _receive_file(sent)
    return _map_named(b"/proc/self/fd/%d" % file.number, None, mapping, size)


def _map_named(path: bytes, inode: int | None, mapping: Mapping, size: int) -> torch.UntypedStorage:
    try:
        with open(path, "r+b" if mapping.writable else "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if inode not in (None, status.st_ino) or status.st_size < mapping.offset + size:
                raise OSError("it has been replaced or cut short")
            storage = _map(file.fileno(), mapping.offset, size, mapping.writable)
    except OSError as error:
        name = os.fsdecode(mapping.path)
        raise RuntimeError(f"receiving a tensor that maps {name}: {error}") from None
    anchor(storage, mapping, path)
    return storage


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
