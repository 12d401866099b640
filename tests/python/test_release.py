"""What a program written for Shoal 0.1.0 may rely on.

Later versions may add to all of it. Add to this file too, but do not adapt it to a change in Shoal.
tests/release does the same for C++.
"""

import inspect
import json
import multiprocessing
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import join, run_processes, run_ranks

import shoal
import shoal.multiprocessing
import shoal.testing

SIGNATURES = {
    "Event": lambda: ...,
    "Event.query": lambda self: ...,
    "Event.record": lambda self, stream=None: ...,
    "Event.synchronize": lambda self, timeout=None: ...,
    "Event.wait": lambda self, stream=None: ...,
    "Stream": lambda device=None, priority=0: ...,
    "Stream.query": lambda self: ...,
    "Stream.record_event": lambda self, event=None: ...,
    "Stream.synchronize": lambda self, timeout=None: ...,
    "Stream.wait_event": lambda self, event: ...,
    "Stream.wait_stream": lambda self, stream: ...,
    "call_once_and_share": lambda func, shape=None, dtype=None, rank=0, group=None: ...,
    "collate": lambda batch: ...,
    "copy_": lambda destination, source: ...,
    "current_stream": lambda device=None: ...,
    "empty": lambda *size, dtype=None, device=None, pin_memory=False: ...,
    "empty_cache": lambda: ...,
    "is_shared": lambda tensor: ...,
    "record_stream": lambda tensor, stream: ...,
    "share_": lambda tensor: ...,
    "shared_tensor": lambda shape, dtype=torch.float32, group=None: ...,
    "stats": lambda group=None: ...,
    "stream_guard": lambda stream: ...,
    "multiprocessing.JoinableQueue": lambda maxsize=0: ...,
    "multiprocessing.Manager": lambda: ...,
    "multiprocessing.Pipe": lambda duplex=True: ...,
    "multiprocessing.Pool": (
        lambda processes=None, initializer=None, initargs=(), maxtasksperchild=None: ...
    ),
    "multiprocessing.Queue": lambda maxsize=0: ...,
    "multiprocessing.SimpleQueue": lambda: ...,
    "multiprocessing.get_context": lambda method=None: ...,
    "multiprocessing.set_forkserver_preload": lambda module_names: ...,
    "testing.RankError": lambda rank, details: ...,
    "testing.spawn": lambda fn, world_size, *args, timeout=300.0: ...,
}

ALLOCATOR_KEYS = {
    *("allocated_bytes", "peak_allocated_bytes", "lent_bytes", "cached_bytes", "imported_bytes"),
    *("segments", "imported_segments", "allocations", "cache_hits", "exports", "imports"),
}

OPERATIONS = [
    *("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "gather", "scatter"),
    *("all_to_all", "send_recv", "barrier"),
]


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    function = shoal
    for part in name.split("."):
        function = getattr(function, part)
    released = inspect.signature(SIGNATURES[name]).parameters
    current = inspect.signature(function).parameters
    for position, old in enumerate(released.values()):
        new = current[old.name]
        assert new.kind == old.kind or old.kind == old.KEYWORD_ONLY, old
        assert new.default == old.default or old.default is old.empty, old
        assert list(current).index(old.name) == position or old.kind == old.KEYWORD_ONLY, old
    for new in current.values():
        optional = new.default is not new.empty or new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD)
        assert new.name in released or optional, new


def test_names():
    assert {name for name in SIGNATURES if "." not in name} | {"FileStore"} <= set(shoal.__all__)
    assert {"RankError", "spawn"} <= set(shoal.testing.__all__)
    assert isinstance(shoal.__version__, str)
    assert shoal.Stream().device == torch.device("cpu")
    error = shoal.testing.RankError(3, "failed")
    assert isinstance(error, RuntimeError) and error.rank == 3
    for name in [*multiprocessing.__all__, "connection", "managers", "pool", "shared_memory"]:
        assert hasattr(shoal.multiprocessing, name), name
    assert set(multiprocessing.__all__) <= set(shoal.multiprocessing.__all__)
    for method in ("fork", "forkserver", "spawn"):
        context = shoal.multiprocessing.get_context(method)
        assert context.get_start_method() == method
        process = context.Process(None, print, "name", (), {}, daemon=True)
        assert (process.name, process.daemon) == ("name", True)


def test_stats():
    def body(rank):
        x, parts = torch.ones(1), [torch.ones(1), torch.ones(1)]
        dist.all_reduce(x)
        dist.reduce(x, 0)
        dist.reduce_scatter(x, parts)
        dist.broadcast(x, 0)
        dist.all_gather(parts, x)
        dist.gather(x, parts if rank == 0 else None, 0)
        dist.scatter(x, parts if rank == 0 else None, 0)
        dist.all_to_all_single(torch.ones(2), torch.ones(2))
        dist.barrier()
        dist.send(x, 1 - rank)
        dist.recv(x, 1 - rank)
        dist.all_reduce(shoal.empty(4 << 20).zero_())
        return shoal.stats()

    for stats in run_ranks(2, body):
        assert all(isinstance(stats["allocator"][key], int) for key in ALLOCATOR_KEYS)
        for name in {*OPERATIONS, "send", "recv"} - {"send_recv"}:
            assert stats["operations"][name]["staged"]["calls"] == 1, name
        assert stats["operations"]["all_reduce"]["staged"]["bytes"] == 4
        assert stats["operations"]["all_reduce"]["in_place"]["bytes"] == 16 << 20


def routes_under(tmp_path, settings):
    """The routes of an all_reduce of three ranks, whose environments have `settings(rank)`."""

    def body(rank):
        os.environ.update(settings(rank), GLOO_SOCKET_IFNAME="lo")
        join(tmp_path / "store", rank, 3)
        dist.all_reduce(torch.ones(1))
        routes = list(shoal.stats()["operations"]["all_reduce"])
        dist.destroy_process_group()
        return routes

    return run_processes(3, body)[0]


@pytest.mark.parametrize(("value", "route"), [("auto", "staged"), ("", "staged"), ("Gloo", "gloo")])
def test_route_setting(tmp_path, value, route):
    assert routes_under(tmp_path, lambda rank: {"SHOAL_ROUTE": value}) == [route]


def test_machine_setting(tmp_path):
    assert routes_under(tmp_path, lambda rank: {"SHOAL_MACHINE": "aab"[rank]}) == ["hierarchical"]


@pytest.mark.parametrize(
    ("words", "on"),
    [("1 true on", True), ("YES 1 1", True), ("0 false off", False), ("No 0 0", False)],
)
def test_switches(tmp_path, capfd, words, on):
    def settings(rank):
        return dict.fromkeys(["SHOAL_VERBOSE", "SHOAL_CUDA_IPC"], words.split()[rank])

    assert routes_under(tmp_path, settings) == ["staged"]
    said = capfd.readouterr().err
    assert ("shoal: " in said) == on and "ignored" not in said


def test_command_line(monkeypatch, capsys):
    def describe(*arguments):
        monkeypatch.setattr(sys, "argv", ["shoal", *arguments])
        with pytest.raises(SystemExit) as ended:
            runpy.run_module("shoal", run_name="__main__")
        assert ended.value.code == 0
        return capsys.readouterr().out

    assert describe("--version") == f"shoal {shoal.__version__}\n"
    assert describe("doctor", "--help")
    sizes = ["8", "4K", "4 KiB", "1mb", "16MiB", "1G"]
    assert "--plot FILE" in describe("bench", "--ops", *OPERATIONS, "--sizes", *sizes, "--help")

    bench = "-m shoal bench --ranks 2 --ops all_gather --sizes 8 1K --compare gloo --json"
    command = [sys.executable, *bench.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)
    assert [(r["operation"], r["backend"], r["ranks"], r["size_bytes"]) for r in rows] == [
        ("all_gather", backend, 2, size) for size in (16, 2048) for backend in ("shoal", "gloo")
    ]
    assert all(row[key] > 0 for row in rows for key in ("time_us", "algbw_GBps", "busbw_GBps"))


def test_file_store_opens_the_releases_file(tmp_path):
    """The first of two users set, appended to and deleted keys, and closed the file."""
    path = shutil.copy(Path(__file__).parents[1] / "cc/data/file_store_v1.bin", tmp_path / "store")
    store = shoal.FileStore(path=path, world_size=2)
    assert isinstance(store, dist.Store) and store.path == str(path)
    assert store.num_keys() == 3 and not store.check(["gone"])
    assert (store.get("greeting"), store.add("count", 1)) == (b"hello, world", 43)
    del store
    assert not path.exists()
    assert shoal.FileStore(str(path)).num_keys() == 0
