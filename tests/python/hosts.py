"""Separate hosts on one machine: network namespaces, joined by veth pairs to a bridge of their own.

The namespaces have no names and no way out. They go when their last descriptor and process do.
Where they are not allowed, hosts are told apart by SHOAL_MACHINE, and talk over loopback.
"""

import ctypes
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _on_own_thread(function):
    """A namespace belongs to a thread, so the caller's stays as it was."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def _new_namespace():
    def make():
        _check(_libc.unshare(_CLONE_NEWNET))
        return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

    return _on_own_thread(make)


def _ip(namespace, *commands):
    def run():
        _check(_libc.setns(namespace, _CLONE_NEWNET))
        program = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin") or "ip"
        subprocess.run([program, "-batch", "-"], input="\n".join(commands), text=True, check=True)

    _on_own_thread(run)


class Hosts:
    """A context manager. `separate` says whether the hosts are namespaces."""

    def __init__(self, count, separate=True, interfaces=1):
        self._interfaces = [f"eth{index}" for index in range(interfaces)]
        self._switch = None
        self._namespaces = []
        try:
            self._switch = _new_namespace() if separate else None
        except PermissionError:
            separate = False
        self.separate = separate
        if not separate:
            return
        _ip(self._switch, "link add switch type bridge", "link set switch up")
        for host in range(count):
            self._namespaces.append(_new_namespace())
            path = f"/proc/{os.getpid()}/fd/{self._namespaces[host]}"
            for index, name in enumerate(self._interfaces):
                port = f"port{host}-{index}"
                _ip(
                    self._switch,
                    f"link add {port} type veth peer name {name} netns {path}",
                    f"link set {port} master switch up",
                )
                _ip(
                    self._namespaces[host],
                    f"address add {self.address(host, index)}/27 dev {name}",
                    f"link set {name} up",
                    "link set lo up",
                )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for namespace in [*self._namespaces, self._switch] if self.separate else []:
            os.close(namespace)

    def address(self, host, interface=0):
        return f"192.0.2.{32 * interface + host + 1}" if self.separate else "127.0.0.1"

    def enter(self, host):
        """Moves this process, which was just forked, to `host`."""
        if self.separate:
            _check(_libc.setns(self._namespaces[host], _CLONE_NEWNET))
        else:
            os.environ["SHOAL_MACHINE"] = str(host)
        os.environ["GLOO_SOCKET_IFNAME"] = ",".join(
            name if self.separate else "lo" for name in self._interfaces
        )

    def unplug(self, host):
        """Drops all that `host` sends or is sent, and tells nobody."""
        _ip(self._switch, f"link set port{host}-0 nomaster")

    def plug(self, host):
        _ip(self._switch, f"link set port{host}-0 master switch")


def bytes_sent(interface=0):
    """By an interface of the host that this process has entered."""
    for line in Path("/proc/thread-self/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == os.environ["GLOO_SOCKET_IFNAME"].split(",")[interface]:
            return int(counters.split()[8])
    raise LookupError("the interface has no counters")
