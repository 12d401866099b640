"""Torch's flight recorder and torchfrtrace, beside Gloo."""

import json
import logging
import os
import pickle
from datetime import timedelta

import torch
import torch.distributed as dist
from faults import Flags, error_of, wait_until
from ranks import HANG_SECONDS, join, run_processes, run_ranks
from torch._C import _distributed_c10d as c10d


def entries(**options):
    return pickle.loads(c10d._dump_fr_trace(**options)).get("entries", [])


def test_entries_are_those_of_gloo(tmp_path):
    def body(backend, rank):
        os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_FR_BUFFER_SIZE="7")
        store = dist.FileStore(str(tmp_path / backend), 2)
        dist.init_process_group(backend, store=store, rank=rank, world_size=2)
        x, parts = torch.ones(2, 3), [torch.ones(2, 3), torch.ones(2, 3)]
        for _ in range(5):
            dist.all_reduce(x.long(), async_op=True).wait()
        dist.broadcast(x, 0)
        dist.all_gather(parts, x)
        dist.gather(x, parts if rank == 0 else None, 0)
        dist.scatter(x, parts if rank == 0 else None, 0)
        dist.all_reduce(x, group=dist.new_group(group_desc="another"))
        dist.barrier()
        wait_until(lambda: all(entry["retired"] for entry in entries()))
        in_json = json.loads(c10d._dump_fr_trace_json())["entries"]
        return entries(), in_json

    def run(backend):
        return run_processes(2, lambda rank: body(backend, rank))[0]

    same = "process_group collective_seq_id input_sizes input_dtypes output_sizes is_p2p".split()
    for expected, actual in zip(run("gloo"), run("shoal"), strict=True):
        assert len(actual) == 7
        for theirs, ours in zip(expected, actual, strict=True):
            assert ours.keys() == theirs.keys()
            assert [ours[key] for key in same] == [theirs[key] for key in same]
            assert ours["profiling_name"].split(":")[1] == theirs["profiling_name"].split(":")[1]
            assert ours["state"] == "completed"
            if "frames" in ours:
                assert __file__ in [frame["filename"] for frame in ours["frames"]]


def test_a_call_is_active_until_it_has_ended():
    def body(rank):
        dist.all_reduce(torch.ones(1))
        if rank == 1:
            flags.wait(0)
        work = dist.all_reduce(torch.ones(5), async_op=True)
        if rank == 0:
            (active,) = entries(onlyActive=True)
            assert (active["input_sizes"], active["state"]) == ([[5]], "scheduled")
            flags.set(0)
        wait_until(lambda: not entries(onlyActive=True))  # Though nobody waits for the Work.
        assert [entry["state"] for entry in entries()] == ["completed"] * 2
        assert work.get_future_result().wait() == 0

    flags = Flags()
    run_ranks(2, body)


def test_a_shrunk_group_is_recorded():
    def body(rank):
        if rank < 2:
            dist.shrink_group([2])
            dist.all_reduce(torch.ones(77))
            assert [[77]] in [entry["input_sizes"] for entry in entries()]

    run_ranks(3, body)


def test_size_0_turns_it_off(tmp_path):
    def body(_):
        os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
        join(tmp_path / "store", 0, 1)
        dist.barrier()
        assert entries() == []

    run_processes(1, body)


def test_torchfrtrace_finds_the_rank_that_skipped_a_call(tmp_path):
    (folder := tmp_path / "traces").mkdir()

    def body(rank):
        os.environ["TORCH_FR_DUMP_TEMP_FILE"] = str(tmp_path / "on_failure_")
        join(tmp_path / "store", rank, 3, HANG_SECONDS)
        x = torch.ones(3, 2)
        dist.all_gather([x.clone() for _ in range(3)], x)
        dist.reduce_scatter(x, [x.clone() for _ in range(3)])
        dist.all_to_all_single(x.clone(), x)
        dist.barrier()
        flags.set(rank)
        flags.wait(0, 1, 2)
        if rank != 1:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
            assert "rank 1" in error_of(dist.all_reduce, x)
        (folder / f"trace_{rank}").write_bytes(c10d._dump_fr_trace())
        flags.set(10 + rank)
        flags.wait(10, 11, 12)

    def analyse(_):
        from torch.distributed.flight_recorder import fr_trace
        from torch.distributed.flight_recorder.components.fr_logger import FlightRecorderLogger

        FlightRecorderLogger().logger.addHandler(logging.FileHandler(tmp_path / "verdict"))
        fr_trace.main([str(folder), "--prefix", "trace_"])

    flags = Flags()
    run_processes(3, body)
    run_processes(1, analyse)
    verdict = (tmp_path / "verdict").read_text()
    assert "missing ranks: {1}" in verdict and "all_reduce" in verdict
    assert verdict.count("Not all ranks joining") == 1 and "mismatch" not in verdict.lower()
