"""Lets a tensor be received after the process that sent it has finished.

A ticket is good only while its sender lives, and a sender can't wait for its receiver, which may be
waiting for it to end. So a process of `shoal.multiprocessing` ends by handing its unused tickets to
its parent's *keeper*, a thread that receives the storages and holds them. A message lists the
keepers of its sender's ancestors, and a receiver whose ticket fails asks them for a new one.

Memory that is not Shoal's travels as a descriptor, which goes to the parent's keeper at once.
If no keeper takes something over, its holder waits a little for the receiver before it ends.
"""

import contextlib
import itertools
import multiprocessing.process
import multiprocessing.util
import os
import resource
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from multiprocessing import resource_sharer
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

import torch

from shoal import _datagrams
from shoal._datagrams import Descriptor
from shoal._extension import _C

_Received = TypeVar("_Received")

# The addresses of keepers, the nearest first.
Keepers = tuple[bytes, ...]

# How often a keeper that holds something looks for what can no longer be received.
_SWEEP_SECONDS = 0.5

# Enough for a receiver that is already waiting, and little for a parent that joins first.
LINGER_SECONDS = 2.0


class PipeEnd(NamedTuple):
    """Names an end of a pipe, in every process."""

    maker: bytes
    serial: int


class _Kept(NamedTuple):
    memory: torch.UntypedStorage | Descriptor | str  # Or why it could not be received.
    destination: PipeEnd | None


class _PipeEnds:
    """Tells which of the pipe ends that this process made are closed in every process."""

    def __init__(self) -> None:
        self._maker = os.urandom(8)
        self._serials = itertools.count()  # Orders the ends and the children.
        self._ends: weakref.WeakValueDictionary[int, Connection] = weakref.WeakValueDictionary()
        self._sent_away: set[PipeEnd] = set()
        self._started: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._closed_by: dict[PipeEnd, int] = {}

    def add(self, connection: Connection) -> PipeEnd:
        self._starts(list(multiprocessing.process._children))  # type: ignore[attr-defined]
        serial = next(self._serials)
        self._ends[serial] = connection
        return PipeEnd(self._maker, serial)

    def note_sent(self, end: PipeEnd) -> bool:
        """Returns whether this process made the end."""
        if end.maker == self._maker:
            self._sent_away.add(end)
        return end.maker == self._maker

    def is_private(self, end: PipeEnd | None) -> bool:
        """Returns whether only this process and its children can have the end."""
        return end is not None and end.maker == self._maker and end not in self._sent_away

    def closed_among(self, ends: set[PipeEnd]) -> set[PipeEnd]:
        """A child may have the ends that were open when it started, until it has been joined."""
        closed_here = list(filter(self._closed, ends))
        starts = self._starts(_unjoined_children())
        now = next(self._serials)
        self._closed_by = {end: self._closed_by.get(end, now) for end in closed_here}
        return {
            end
            for end, closed in self._closed_by.items()
            if not any(end.serial < start < closed for start in starts)
        }

    def _starts(self, children: Iterable[object]) -> list[int]:
        """A child counts as started when it is first seen, whichever module has started it."""
        return [self._started.setdefault(child, next(self._serials)) for child in children]

    def _closed(self, end: PipeEnd) -> bool:
        connection = self._ends.get(end.serial)
        return (connection is None or connection.closed) and self.is_private(end)


def _unjoined_children() -> list[object]:
    # The waitpid of active_children() would race with that of a join. And start() lists a child
    # there only after it has dropped the arguments, which may close an end.
    references = multiprocessing.process._dangling.data.copy()  # type: ignore[attr-defined]
    pid = os.getpid()
    children = []
    for process in (reference() for reference in references):
        popen = getattr(process, "_popen", None)
        if popen is not None and popen.returncode is None and process._parent_pid == pid:
            children.append(process)
    return children


class _Keeper:
    """Holds what this process's descendants have left, by the ticket that their message has."""

    def __init__(self) -> None:
        self._server: _datagrams.Server | None = None
        self._lock = threading.Lock()
        self._kept: dict[bytes, _Kept] = {}

    def start(self) -> bytes:
        with self._lock:
            if self._server is None:
                server = _datagrams.Server()
                threading.Thread(
                    target=self._serve, args=(server,), name="shoal-keeper", daemon=True
                ).start()
                self._server = server
                if multiprocessing.parent_process() is not None and not has_keeper():
                    # A standard process, whose parent may be about to receive what this keeps.
                    multiprocessing.util.Finalize(
                        None, hand_over, (LINGER_SECONDS,), exitpriority=-sys.maxsize
                    )
            return self._server.address

    def hand_on(self) -> None:
        deadline = time.monotonic() + LINGER_SECONDS
        with self._lock:
            for ticket, kept in list(self._kept.items()):
                if _state.pipe_ends.is_private(kept.destination) or _pass_up(ticket, kept):
                    del self._kept[ticket]
        while time.monotonic() < deadline:
            with self._lock:
                if not self._kept or self._server is None:
                    return
            time.sleep(0.01)

    def abandon(self) -> None:
        # In a forked child, where the lock may be held for good and the thread's frame never goes.
        self._kept.clear()
        if self._server is not None:
            self._server.close()

    def _serve(self, server: _datagrams.Server) -> None:
        swept = time.monotonic()
        try:
            while True:
                if server.wait(_SWEEP_SECONDS if self._kept else None):
                    with self._lock:  # So the process does not end before the reply has gone.
                        server.answer(self._handle)
                if time.monotonic() - swept >= _SWEEP_SECONDS:
                    self._sweep()
                    swept = time.monotonic()
        finally:
            with self._lock:
                server.close()  # Clients wait for as long as it is open.
                self._server = None

    def _handle(self, verb: str, *details: Any) -> object:
        if verb == "sent":
            return _state.pipe_ends.note_sent(*details)
        return self._keep(*details) if verb == "keep" else self._take(*details)

    def _keep(self, ticket: bytes, sent: Any, destination: PipeEnd | None) -> bool:
        memory = sent
        if isinstance(sent, tuple):
            try:
                memory = _C.receive_storage_unless_used(sent)
            except Exception as error:
                memory = str(error)
            if memory is None:  # The receiver was quicker.
                return True
        elif not isinstance(sent, Descriptor) or _is_scarce(sent):
            return False
        self._kept[ticket] = _Kept(memory, destination)
        return True

    def _take(self, ticket: bytes) -> object:
        kept = self._kept.pop(ticket, None)
        if kept is None:
            return None
        sent = _send_again(kept.memory)
        if not isinstance(sent, tuple):
            return sent
        _remember(sent, None)
        return _state.ancestors, sent

    def _sweep(self) -> None:
        with self._lock:
            destinations = {kept.destination for kept in self._kept.values() if kept.destination}
            closed = _state.pipe_ends.closed_among(destinations)
            for ticket in [key for key, kept in self._kept.items() if kept.destination in closed]:
                del self._kept[ticket]


class _State:
    """What belongs to one process. A forked child starts anew."""

    def __init__(self) -> None:
        self.ancestors: Keepers = ()
        self.keeper = _Keeper()
        self.pipe_ends = _PipeEnds()
        self.unreceived: dict[bytes, tuple[Any, PipeEnd | None]] = {}
        self.prune_at = 0


_state = _State()


def after_fork() -> None:
    """Lets go of the parent's keeper, whose socket must close when the parent ends."""
    global _state
    inherited, _state = _state, _State()
    inherited.keeper.abandon()


def name_pipe_end(connection: Connection) -> PipeEnd:
    """Names a new end. What was sent to it is kept only while some process may have it open."""
    return _state.pipe_ends.add(connection)


def note_pipe_end_sent(end: PipeEnd) -> None:
    """Says that an end has gone in a message, and so to any process."""
    if not _state.pipe_ends.note_sent(end):
        _tell_ancestors("sent", end)


def keepers_for_child() -> Keepers:
    """Starts this process's keeper, and returns those of a child that is about to start."""
    return _state.keeper.start(), *_state.ancestors


def set_keepers(keepers: Keepers) -> None:
    """Says that this process will end by calling `hand_over`."""
    _state.ancestors = keepers


def track(sent: Any, destination: PipeEnd | None) -> Keepers:
    """Remembers a storage that is on its way, and returns where it may be if this process ends."""
    if _state.ancestors:
        _remember(sent, destination)
    return _state.ancestors


def _remember(sent: Any, destination: PipeEnd | None) -> None:
    state = _state
    if len(state.unreceived) >= state.prune_at:
        for ticket in list(state.unreceived):
            if not _C.awaits_receiver(ticket):
                state.unreceived.pop(ticket, None)
        state.prune_at = 2 * len(state.unreceived) + 64
    state.unreceived[sent[0]] = sent, destination


def hand_over(seconds: float) -> None:
    """Gives a keeper all that can still be received from this process, whose children have ended.

    Waits `seconds` for the receivers of what no keeper takes. None can take a GPU's memory.
    """
    _state.keeper.hand_on()
    left = []
    while _state.unreceived:
        ticket, (sent, destination) = _state.unreceived.popitem()
        wanted = _C.awaits_receiver(ticket) and not _state.pipe_ends.is_private(destination)
        if wanted and (sent[3] or not _give(ticket, sent, destination)):
            left.append(ticket)
    deadline = time.monotonic() + seconds
    while any(map(_C.awaits_receiver, left)) and time.monotonic() < deadline:
        time.sleep(0.01)


def receive(
    keepers: Keepers, rebuild: Callable[..., _Received], sent: Any, *rest: Any
) -> _Received:
    """Returns `rebuild(sent, *rest)`, with a keeper's ticket if the sender's has gone to one."""
    try:
        return rebuild(sent, *rest)
    except RuntimeError:
        reply = _take(keepers, sent[0])
        if reply is None:
            raise
    keepers, sent = reply
    return receive(keepers, rebuild, sent, *rest)


class _KeptDescriptor(NamedTuple):
    keepers: Keepers
    ticket: bytes

    def detach(self) -> int:
        descriptor: Descriptor | None = _take(self.keepers, self.ticket)
        if descriptor is None:
            raise RuntimeError(
                "receiving shared memory: it was received already, or its sender's parent has ended"
            )
        return descriptor.detach()


def has_keeper() -> bool:
    """Returns whether what this process sends can outlast it."""
    return bool(_state.ancestors)


def send_descriptor(number: int, destination: PipeEnd | None) -> object:
    """Like `DupFd`, but if this process has a keeper, the result is good after its end."""
    ticket = os.urandom(16)
    if _give(ticket, Descriptor(os.dup(number)), destination):
        return _KeptDescriptor(_state.ancestors, ticket)
    return resource_sharer.DupFd(number)


def _take(keepers: Keepers, ticket: bytes) -> Any:
    try:
        replies = (_datagrams.ask(address, "take", ticket) for address in keepers)
        reply = next(filter(None, replies), None)
    except OSError as error:  # A pool would take that for the end of its queue.
        raise RuntimeError(f"receiving shared memory: {error}") from None
    if isinstance(reply, str):
        raise RuntimeError(reply) from None
    return reply


def _send_again(memory: torch.UntypedStorage | Descriptor | str) -> Any:
    try:
        return _C.send_storage(memory) if isinstance(memory, torch.UntypedStorage) else memory
    except Exception as error:
        return str(error)


def _pass_up(ticket: bytes, kept: _Kept) -> bool:
    """Returns whether this process is rid of what it has kept."""
    if isinstance(kept.memory, str):
        return True
    return has_keeper() and _give(ticket, _send_again(kept.memory), kept.destination)


def _is_scarce(descriptor: Descriptor) -> bool:
    """A new descriptor has the lowest free number, so this leaves the program half of them."""
    return descriptor.number >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2


def _give(ticket: bytes, sent: Any, destination: PipeEnd | None) -> bool:
    return _tell_ancestors("keep", ticket, sent, destination)


def _tell_ancestors(*request: object) -> bool:
    """Asks each keeper in turn, and returns whether one has agreed."""
    for address in _state.ancestors:
        with contextlib.suppress(OSError):  # This process has no descriptor to spare.
            if _datagrams.ask(address, *request) is True:
                return True
    return False
