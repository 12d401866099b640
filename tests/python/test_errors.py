"""A failed group raises an error whose kind and global ranks a program can read."""

import os
import pickle
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from faults import Flags, press_ctrl_c, when_blocked
from ranks import run_ranks
from torch.nn.parallel import DistributedDataParallel

import shoal

WAITS = {
    "blocking": lambda group: dist.all_reduce(torch.ones(4), group=group),
    "work": lambda group: dist.all_reduce(torch.ones(4), group=group, async_op=True).wait(),
    "future": lambda group: (
        dist.all_reduce(torch.ones(4), group=group, async_op=True).get_future().wait()
    ),
    "receive": lambda group: dist.recv(torch.ones(4), 3, group=group),
    "monitored_barrier": dist.monitored_barrier,
}


def interrupt(group):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    when_blocked(press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        dist.recv(torch.ones(1), 1, group=group)


FAULTS = {
    "died": lambda group: os.kill(os.getpid(), signal.SIGKILL),
    "left": dist.destroy_process_group,
    "timeout": lambda group: None,
    "disagreement": lambda group: pytest.raises(shoal.GroupError, dist.barrier, group),
    "aborted": lambda group: group.abort(),
    "interrupted": interrupt,
}
CASES = [(kind, "blocking") for kind in FAULTS] + [("died", wait) for wait in list(WAITS)[1:]]


@pytest.mark.parametrize(("kind", "wait"), CASES)
def test_error_has_its_kind_and_global_ranks(kind, wait):
    flags = Flags()

    def body(rank):
        group = dist.new_group([1, 2, 3], group_desc="stage two")
        dist.barrier()
        if rank == 0:
            return None
        if rank == 3:
            flags.wait(11, 12)
            FAULTS[kind](group)
            return flags.wait(1, 2)
        flags.set(10 + rank)
        if kind == "timeout":
            flags.wait(11, 12)
            group.set_timeout(timedelta(seconds=2))
        with pytest.raises(dist.DistBackendError, match="stage two") as caught:
            WAITS[wait](group)
        flags.set(rank)
        error = pickle.loads(pickle.dumps(caught.value))
        return type(error), error.kind, error.ranks

    results = run_ranks(4, body, killed=[3] if kind == "died" else [])
    assert results[1:3] == [(shoal.GroupError, kind, [3])] * 2


def test_ddp_passes_the_error_on():
    def body(rank):
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(shoal.GroupError) as caught:
            loss.backward()
        return caught.value.kind, caught.value.ranks

    assert run_ranks(2, body, killed=[1])[0] == ("died", [1])


def test_error_that_leaves_the_group_working_is_no_group_error():
    def body(rank):
        with pytest.raises(dist.DistBackendError) as caught:
            dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND)
        assert not isinstance(caught.value, shoal.GroupError)
        dist.barrier()

    run_ranks(2, body)


def test_message_escapes_the_bytes_that_are_not_utf_8(tmp_path):
    valid = "\x7f\x80\u07ff\u0800\ud7ff\ue000\uffff\U00010000\U0010ffff".encode()
    overlong = b"\xc1\xbf \xe0\x9f\xbf \xf0\x8f\xbf\xbf"
    cut = b"\x80 \xc2 \xe2\x82 \xf0\x9f\x98"
    no_character = b"\xed\xa0\x80 \xed\xbf\xbf \xf4\x90\x80\x80 \xf8\x88\x80\x80\x80 \xff"
    name = b" ".join([valid, overlong, cut, no_character])
    with pytest.raises(dist.DistStoreError) as raised:
        shoal.FileStore(tmp_path / os.fsdecode(name) / "store", 1)
    assert name.decode(errors="backslashreplace") in str(raised.value)
