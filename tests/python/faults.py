"""What the fault tests share: every collective behind one interface, and ways to stage a fault."""

import mmap
import os
import signal
import socket
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import HANG_SECONDS

import shoal

# The name of each call in Shoal's messages.
COLLECTIVES = {
    "all_reduce": "all_reduce",
    "all_reduce_coalesced": "all_reduce",
    "reduce": "reduce",
    "broadcast": "broadcast",
    "all_gather": "all_gather",
    "all_gather_into_tensor": "all_gather",
    "gather": "gather",
    "scatter": "scatter",
    "reduce_scatter": "reduce_scatter",
    "reduce_scatter_tensor": "reduce_scatter",
    "all_to_all": "all_to_all",
    "all_to_all_single": "all_to_all",
    "barrier": "barrier",
}
WITH_DATA = [name for name in COLLECTIVES if name != "barrier"]
ROOTED = ["reduce", "broadcast", "gather", "scatter"]
REDUCING = [name for name in COLLECTIVES if "reduce" in name]

each_mode = pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "async"])


class Call:
    """One rank's arguments for a collective, and what its tensors hold before and after it."""

    def __init__(
        self, name, group=None, count=6, dtype=torch.float32, root=0, op=dist.ReduceOp.SUM,
        shared=False,
    ):  # fmt: skip
        self.name = name
        self._group = group
        self._shared = shared
        self._tensors = []
        rank, ranks = dist.get_rank(group), range(dist.get_world_size(group))
        ramp = (torch.arange(count) % 251).to(dtype)

        def part(giver, taker=0):
            return ramp + (100 * giver + 10 * taker)

        def total(taker=0):
            return sum(part(giver, taker) for giver in ranks)

        def output(after):
            return self._add(torch.full_like(after, -1), after)

        def parts(make, values):
            whole = name.endswith(("_tensor", "_single"))
            return make(torch.cat(values)) if whole else [make(value) for value in values]

        self._options = {"op": op} if name in REDUCING else {}
        match COLLECTIVES[name]:
            case "all_reduce" if name.endswith("coalesced"):
                self._arguments = [[self._add(part(rank, i), total(i)) for i in range(2)]]
            case "all_reduce":
                self._arguments = [self._add(part(rank), total())]
            case "reduce":
                self._arguments = [self._add(part(rank), total() if rank == root else None), root]
            case "broadcast":
                self._arguments = [self._add(part(rank), part(root)), root]
            case "all_gather":
                self._arguments = [parts(output, [part(r) for r in ranks]), self._add(part(rank))]
            case "gather":
                outputs = [output(part(r)) for r in ranks] if rank == root else None
                self._arguments = [self._add(part(rank)), outputs, root]
            case "scatter":
                inputs = [self._add(part(root, r)) for r in ranks] if rank == root else None
                self._arguments = [output(part(root, rank)), inputs, root]
            case "reduce_scatter":
                inputs = parts(self._add, [part(rank, r) for r in ranks])
                self._arguments = [output(total(rank)), inputs]
            case "all_to_all":
                inputs = parts(self._add, [part(rank, r) for r in ranks])
                self._arguments = [parts(output, [part(r, rank) for r in ranks]), inputs]
            case "barrier":
                self._arguments = []

    def _add(self, before, after=None):
        tensor = shoal.share_(before.clone()) if self._shared else before.clone()
        self._tensors.append((tensor, before, before if after is None else after))
        return tensor

    def start(self, async_op=True):
        if self.name == "all_reduce_coalesced":  # Torch's function hides the Work behind a future.
            options = dist.AllreduceCoalescedOptions()
            options.reduceOp, options.asyncOp = self._options["op"], async_op
            return (self._group or dist.group.WORLD).allreduce_coalesced(*self._arguments, options)
        function = getattr(dist, self.name)
        return function(*self._arguments, **self._options, group=self._group, async_op=async_op)

    def run(self, blocking=True):
        if blocking:
            self.start(async_op=False)
        else:
            self.start().wait()

    def check(self, blocking=True):
        """Runs the call afresh, and checks its results."""
        for tensor, before, _ in self._tensors:
            tensor.copy_(before)
        self.run(blocking)
        assert self.right(), self.name

    def right(self):
        return all(torch.equal(tensor, after) for tensor, _, after in self._tensors)

    def unchanged(self):
        return all(torch.equal(tensor, before) for tensor, before, _ in self._tensors)

    def scribble(self):
        for tensor, _, _ in self._tensors:
            tensor.fill_(-7)

    def scribbled(self):
        return all(tensor.eq(-7).all() for tensor, _, _ in self._tensors)


def message_waits(peer, blocking):
    """Each way to wait for a message to or from `peer`, as a function of the group."""
    small, large = torch.zeros(4), torch.zeros(1 << 20)

    def batch(group):
        for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, small, peer, group)]):
            work.wait()

    if blocking:
        return {
            "recv": lambda group: dist.recv(small, peer, group),
            "recv_any": lambda group: dist.recv(small, None, group),
            "send": lambda group: dist.send(large, peer, group),
        }
    return {
        "recv": lambda group: dist.irecv(small, peer, group).wait(),
        "recv_any": lambda group: dist.irecv(small, None, group).wait(),
        "send": lambda group: dist.isend(large, peer, group).wait(),
        "batch": batch,
    }


def error_of(function, *arguments, **options):
    """The message of the DistBackendError that the function must raise."""
    with pytest.raises(dist.DistBackendError) as caught:
        function(*arguments, **options)
    return str(caught.value)


def wait_until(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


class Flags:
    """Lets forked ranks wait for each other without the group under test. Make it before them."""

    def __init__(self):
        self._memory = mmap.mmap(-1, 4096)

    def set(self, index):
        self._memory[index] = 1

    def wait(self, *indexes):
        wait_until(lambda: all(self._memory[index] for index in indexes))


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: "T (stopped)" in Path(f"/proc/{pid}/status").read_text())


def when_blocked(action):
    """Calls `action` on another thread, once this one has stayed asleep in one call for a while."""
    ident, stat = threading.get_ident(), Path(f"/proc/self/task/{threading.get_native_id()}/stat")

    def watch():
        place, sightings = None, 0
        while sightings < 4:
            time.sleep(0.01)
            frame = sys._current_frames()[ident]
            last, place = place, (frame.f_code, frame.f_lasti)
            asleep = stat.read_text().rpartition(")")[2].split()[0] == "S"
            sightings = sightings + asleep if place == last else 0
        action()

    threading.Thread(target=watch, daemon=True).start()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


SCHEMES = ["file", "tcp", "env"]


def joiner(scheme, folder):
    """A function with which each rank joins the default group through one of torch's stores."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = {"file": f"{folder}/store", "tcp": f"127.0.0.1:{port}", "env": ""}[scheme]

    def join(rank, size, timeout=HANG_SECONDS):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        dist.init_process_group(
            "shoal",
            init_method=f"{scheme}://{address}",
            rank=rank,
            world_size=size,
            timeout=timedelta(seconds=timeout),
        )

    return join
