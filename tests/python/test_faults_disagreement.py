"""Ranks disagree: all raise, with what each passed, and no tensor changes."""

import itertools
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from faults import (
    COLLECTIVES,
    REDUCING,
    ROOTED,
    WITH_DATA,
    Call,
    each_mode,
    error_of,
)
from ranks import join, run_processes, run_ranks

# Sizes that travel with the signature, in several chunks, and by being read in place.
SIZES = [{"count": 6}, {"count": 300_000}, {"count": 20_000, "shared": True}]


def disagree(blocking, cases):
    """A case is most ranks' arguments, those of the odd one out, and words of the error."""

    def body(rank):
        warnings.simplefilter("ignore", FutureWarning)
        for index, (usual, odd, words) in enumerate(cases):
            group = dist.new_group()
            call = Call(group=group, **(usual | odd if rank == index % 3 else usual))
            error = error_of(call.run, blocking)
            for word in ["the ranks disagree", "rank 0", "rank 1", "rank 2", *words]:
                assert word in error, (usual, odd)
            assert call.unchanged(), (usual, odd)
            assert "the ranks disagree" in error_of(dist.barrier, group)
            dist.destroy_process_group(group)

    run_ranks(3, body)


def at_each_size(names):
    return [{"name": name, **size} for name in names for size in SIZES]


@each_mode
def test_operation(blocking):
    names = sorted(set(COLLECTIVES.values()))
    pairs = zip(itertools.combinations(names, 2), itertools.cycle(SIZES))
    disagree(blocking, [({"name": a, **size}, {"name": b}, [a, b]) for (a, b), size in pairs])


@each_mode
def test_dtype(blocking):
    odd = {"dtype": torch.int32}
    disagree(blocking, [(usual, odd, ["float32", "int32"]) for usual in at_each_size(WITH_DATA)])


@each_mode
def test_count(blocking):
    cases = [
        (usual, {"count": count}, [])
        for usual, count in zip(at_each_size(WITH_DATA), itertools.cycle([7, 0, 70_000, 5]))
    ]
    cases.append(({"name": "all_reduce"}, {"count": 9}, ["6 x float32", "9 x float32"]))
    disagree(blocking, cases)


@each_mode
def test_reduction(blocking):
    odd = {"op": dist.ReduceOp.MAX}
    disagree(blocking, [(usual, odd, ["SUM", "MAX"]) for usual in at_each_size(REDUCING)])


@each_mode
def test_root(blocking):
    disagree(blocking, [(u, {"root": 2}, ["root 0", "root 2"]) for u in at_each_size(ROOTED)])


@each_mode
def test_splits(blocking):
    def body(rank):
        # The totals agree, and so do the parts that each rank keeps.
        rows = [2, 3, 1] if rank == 0 else [2, 2, 2]
        output = torch.zeros(6)

        def run():
            work = dist.all_to_all_single(
                output, torch.ones(6), [2] * 3, rows, async_op=not blocking
            )
            work.wait()

        error = error_of(run)
        assert "[2, 3, 1]" in error and "[2, 2, 2]" in error
        assert not output.any()

    run_ranks(3, body)


@each_mode
def test_one_rank_passes_bad_arguments(blocking):
    def body(rank):
        output = torch.zeros(5 if rank == 1 else 6)

        def run():
            dist.all_gather_into_tensor(output, torch.ones(2), async_op=not blocking).wait()

        assert "rank 1: all_gather, which it refuses" in error_of(run)
        assert not output.any()

    run_ranks(3, body)


@pytest.mark.parametrize(
    "buffer", [torch.zeros(3), torch.zeros(5), torch.zeros(4, dtype=torch.int32)], ids=str
)
@pytest.mark.parametrize("source", [0, None])
def test_receive_does_not_match_its_send(buffer, source):
    def body(rank):
        if rank == 0:
            dist.send(torch.ones(4), 1)
        error = error_of(dist.recv, buffer, source) if rank == 1 else error_of(dist.barrier)
        assert "rank 0: send(4 x float32)" in error
        assert f"rank 1: recv({len(buffer)} x {str(buffer.dtype).removeprefix('torch.')})" in error
        assert not buffer.any()

    run_ranks(3, body)


@pytest.mark.parametrize("sizes", [(2, 3), (3, 2)], ids=str)
def test_world_size(tmp_path, sizes):
    for error in run_processes(2, lambda r: error_of(join, tmp_path / "store", r, sizes[r])):
        assert "world size 2" in error and "world size 3" in error


def test_settings(tmp_path):
    def body(rank):
        if rank == 1:
            os.environ["SHOAL_ROUTE"] = "gloo"
        return error_of(join, tmp_path / "store", rank, 2)

    for error in run_processes(2, body):
        assert "the ranks disagree" in error and "SHOAL_ROUTE=gloo" in error


def test_two_processes_claim_one_rank(tmp_path):
    for error in run_processes(2, lambda _: error_of(join, tmp_path / "store", 1, 2)):
        assert "two processes both claim rank 1" in error
