"""Requests and replies between processes of one user, over abstract Unix sockets.

They are datagrams, so that a server needs no descriptor for a client.
A descriptor that can't be passed arrives as a string that says why.
"""

import contextlib
import io
import os
import pickle
import select
import socket
import struct
from collections.abc import Callable
from typing import Any

_MOST_BYTES = 1 << 16
_CREDENTIALS = struct.Struct("iII")  # A process, a user and a group.
_DESCRIPTOR = struct.Struct("i")
_PROBE_MILLISECONDS = 100


class Descriptor:
    """Owns a file descriptor. A request or a reply can carry one."""

    def __init__(self, number: int) -> None:
        self.number = number

    def detach(self) -> int:
        """Makes the caller the owner."""
        number, self.number = self.number, -1
        return number

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)


class Server:
    """Answers one request at a time."""

    def __init__(self) -> None:
        self.address = b"\0shoal-" + os.urandom(16).hex().encode()
        self._socket = _open(self.address)

    def wait(self, seconds: float | None) -> bool:
        """Returns whether a request has come within `seconds`."""
        return _readable(self._socket, None if seconds is None else seconds * 1000)

    def answer(self, handle: Callable[..., object]) -> None:
        """Replies to the next request with `handle(*request)`."""
        request, client = _receive(self._socket)
        reply = None if request is None else handle(*request)
        # A send waits only while hundreds of replies are unread. Another user is not worth that.
        flags = socket.MSG_DONTWAIT if request is None else 0
        if client:
            with contextlib.suppress(OSError):  # The client has died.
                try:
                    _send(self._socket, reply, flags, client)
                except OSError as error:
                    _send(self._socket, _not_passed(error), flags, client)

    def close(self) -> None:
        """Closes this process's descriptor."""
        self._socket.close()


def ask(address: bytes, *request: object) -> Any:
    """Returns the server's reply, or None if it has ended or belongs to another user."""
    with _open(b"") as client, contextlib.suppress(ConnectionError):
        client.connect(address)
        _send(client, request, 0, address)
        # A server's end wakes nobody, but it refuses the next connection.
        while not _readable(client, _PROBE_MILLISECONDS) and client.connect_ex(address) == 0:
            pass
        if _readable(client, 0):
            return _receive(client)[0]
    return None


def _open(address: bytes) -> socket.socket:
    opened = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    opened.setblocking(True)  # Whatever the program's default timeout.
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    opened.bind(address)  # The kernel picks a name for an empty one.
    return opened


def _readable(source: socket.socket, milliseconds: float | None) -> bool:
    poll = select.poll()
    poll.register(source, select.POLLIN)
    return bool(poll.poll(milliseconds))


def _not_passed(reason: object) -> str:
    return f"passing a descriptor: {reason}. Raise the descriptor limit with `ulimit -n`"


def _send(sender: socket.socket, message: object, flags: int, address: bytes) -> None:
    data = io.BytesIO()
    pickler = _Pickler(data)
    pickler.dump(message)
    sender.sendmsg([data.getvalue()], pickler.ancillary, flags, address)


def _receive(source: socket.socket) -> tuple[Any, bytes | None]:
    """Returns a message and its sender. Any user can write to the socket, so others' are None."""
    room = socket.CMSG_SPACE(_CREDENTIALS.size) + socket.CMSG_SPACE(_DESCRIPTOR.size)
    data, ancillary, _, sender = source.recvmsg(_MOST_BYTES, room, socket.MSG_CMSG_CLOEXEC)
    user, attached = None, []
    for _, kind, content in ancillary:
        if kind == socket.SCM_CREDENTIALS:
            _, user, _ = _CREDENTIALS.unpack(content)
        elif kind == socket.SCM_RIGHTS:
            attached += [Descriptor(number) for (number,) in _DESCRIPTOR.iter_unpack(content)]
    if user == os.getuid():
        with contextlib.suppress(Exception):
            return _Unpickler(data, attached).load(), sender
    return None, sender


class _Pickler(pickle.Pickler):
    ancillary: tuple[tuple[int, int, bytes], ...] = ()

    def persistent_id(self, obj: object) -> bool | None:
        if not isinstance(obj, Descriptor):
            return None
        self.ancillary = ((socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(obj.number)),)
        return True


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, attached: list[Descriptor]) -> None:
        super().__init__(io.BytesIO(data))
        self._attached = attached

    def persistent_load(self, _: object) -> Descriptor | str:
        # The kernel drops a descriptor that it has no room for.
        return self._attached.pop() if self._attached else _not_passed("too many open files")
