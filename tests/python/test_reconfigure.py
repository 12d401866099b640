"""Torch's `reconfigure`, with each program run on Gloo too."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from faults import Call, Flags, die, error_of
from ranks import HANG_SECONDS, run_processes

import _shoal_autoload
import shoal

pytestmark = pytest.mark.skipif(
    not hasattr(dist, "_reconfigure"), reason="torch has reconfigure from 2.14 on"
)

each_backend = pytest.mark.parametrize("backend", ["gloo", "shoal", "cpu:shoal", "replaced"])


def enter(backend, folder, rank, size):
    """Makes the default group, which has joined nobody yet. Returns the store."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if backend == "replaced":
        os.environ["SHOAL_REPLACE_GLOO"] = "1"
        _shoal_autoload.load()
    store = dist.FileStore(str(folder / "store"), -1)
    dist.init_process_group(
        "gloo" if backend == "replaced" else backend,
        store=store,
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=HANG_SECONDS),
        enable_reconfigure=True,
    )
    assert dist._supports_reconfigure()
    assert (dist.get_rank(), dist.get_world_size()) == (rank, size)
    return store


def regroup(store, uuid, process, members, collection=list):
    store.set(f"{uuid}/{process}", dist._get_reconfigure_handle())
    handles = collection(store.get(f"{uuid}/{member}").decode() for member in members)
    dist._reconfigure(uuid, handles).wait()
    dist.all_gather_object(everyone := [None] * dist.get_world_size(), process)
    assert everyone == members and everyone[dist.get_rank()] == process
    Call("all_reduce").check()


@each_backend
def test_a_replacement_takes_the_place_of_a_dead_rank(backend, tmp_path):
    flags = Flags()

    def body(process):
        if process == 3:
            flags.wait(4)
        store = enter(backend, tmp_path, 1 if process == 3 else process, 3)
        if process < 3:
            regroup(store, 1, process, [0, 1, 2], set)
            flags.set(process)
            if process == 1:
                flags.wait(0, 2)
                die()
            if backend != "gloo":  # Which may wait for its timeout.
                assert "rank 1 has died" in error_of(dist.barrier)
            regroup(store, 2, process, [2, 0])
            flags.set(4)
        regroup(store, 3, process, [0, 3, 2])
        assert bool(shoal.stats()["operations"]) == (backend != "gloo")
        dist.barrier()
        dist.destroy_process_group()

    run_processes(4, body, killed={1})


@each_backend
def test_mistakes_leave_the_group_as_it_was(backend, tmp_path):
    def body(rank):
        store = enter(backend, tmp_path, rank, 2)
        with pytest.raises(RuntimeError, match="reconfigure"):
            dist.all_reduce(torch.ones(1))
        regroup(store, 10 + rank, rank, [rank])
        own = dist._get_reconfigure_handle()
        store.set(f"handle/{rank}", own)
        other = store.get(f"handle/{1 - rank}").decode()
        for uuid, handles, message in (
            (10 + rank, [own], "already used"),
            (20, [other], "not part of the new"),
            (21, [own, own], "must be unique"),
            (22, [own, "nonsense"], "reconfigure handle"),
        ):
            with pytest.raises(RuntimeError, match=message):
                dist._reconfigure(uuid, handles)
        with pytest.raises(RuntimeError):
            dist._reconfigure(30 + rank, [own, other], timeout=timedelta(milliseconds=100))
        assert (dist.get_rank(), dist.get_world_size()) == (0, 1)
        dist.group.WORLD.abort()
        regroup(store, 40, rank, [0, 1])
        dist.barrier()
        dist.destroy_process_group()

    run_processes(2, body)
