"""Groups that span hosts, over torch's own Gloo: their results, and what they cost."""

import functools
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hosts import Hosts, bytes_sent
from placements import (
    ALL_ALONE,
    COUNTS,
    INTERLEAVED,
    ONE_ALONE,
    check_collectives,
    check_messages,
    run_across,
    values,
)
from torch.distributed import ReduceOp

import shoal


def noise(seed, count, dtype=torch.float32):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed)).to(dtype)


def routes():
    return {row[1] for row in dist.group.WORLD._get_backend(torch.device("cpu")).traffic()}


@pytest.mark.parametrize(
    ("placement", "separate"),
    [(INTERLEAVED, True), (ONE_ALONE, True), (ALL_ALONE, True), ((1, 0, 0, 1), False)],
)
def test_every_operation_is_right(placement, separate, capfd):
    size = len(placement)

    def body(rank, _hosts):
        for count in COUNTS:
            check_collectives(rank, size, count)
        assert routes() == {"gloo" if placement == ALL_ALONE else "hierarchical"}
        check_messages(rank, size)

        with pytest.raises(RuntimeError, match="BAND"):
            dist.all_reduce(torch.ones(3), ReduceOp.BAND)
        work = dist.all_reduce(x := torch.ones(5), async_op=True)
        dist.all_gather_object(objects := [None] * size, "x" * rank)
        work.wait()
        assert x.tolist() == [size] * 5
        assert objects == ["x" * r for r in range(size)]
        dist.monitored_barrier()

        for members in ([1, 2], [0, 2]):
            group = dist.new_group(members)
            if rank in members:
                dist.all_reduce(x := torch.tensor([rank]), group=group)
                assert x.item() == sum(members)

    run_across(placement, body, separate=separate)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("placement", [INTERLEAVED, (0, 1, 0, 2, 0)])
def test_sums_go_by_machine_and_round_once_at_any_size(placement):
    size = len(placement)

    def total(terms):
        machines = [[t for t, h in zip(terms, placement, strict=True) if h == m] for m in range(3)]
        return sum(sum(machine) for machine in machines if machine)

    def body(rank, _hosts):
        for count in (7, 300_001):
            for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
                wide = torch.promote_types(dtype, torch.float32)
                terms = [noise(r, count, dtype).to(wide) for r in range(size)]
                for op, expected in (
                    (ReduceOp.SUM, total(terms)),
                    (ReduceOp.AVG, total(terms) / size),
                    (
                        dist._make_nccl_premul_sum(rank + 0.5),
                        total([term * (r + 0.5) for r, term in enumerate(terms)]),
                    ),
                ):
                    dist.all_reduce(x := terms[rank].to(dtype, copy=True), op)
                    assert torch.equal(x, expected.to(dtype)), (dtype, op)

            # The sum overflows, and the mean is negative and not whole.
            dist.all_reduce(x := torch.full((count,), -(2**62) - rank**2 - rank % 2), ReduceOp.AVG)
            assert x.unique().tolist() == [-(2**62) - 6]
            dist.all_reduce(
                x := torch.full((count,), torch.nan if rank == 3 else 0.0), ReduceOp.MAX
            )
            assert x.isnan().all()

    run_across(placement, body)


def test_a_host_sends_the_tensor_once():
    x = torch.ones(4 << 20)

    def body(_rank, hosts):
        before = bytes_sent()
        dist.barrier()
        dist.all_reduce(x)
        dist.barrier()
        # Loopback counts what both hosts send.
        return (bytes_sent() - before) / x.nbytes / (1 if hosts.separate else 2)

    for sent in run_across(INTERLEAVED, body):
        assert 0.99 <= sent <= 1.1


def test_shared_tensors_have_a_copy_on_each_host():
    def body(rank, hosts):
        table = shoal.call_once_and_share(lambda: values(3, 70_001), rank=3)
        assert torch.equal(table, values(3, 70_001))
        marks = shoal.shared_tensor((len(ONE_ALONE),))
        marks[rank] = 1
        dist.barrier()
        assert marks.tolist() == [
            host == ONE_ALONE[rank] or not hosts.separate for host in ONE_ALONE
        ]
        if hosts.separate:
            dist.all_reduce(table)  # Neighbours pass the very same memory.
            assert torch.equal(table, len(ONE_ALONE) * values(3, 70_001))

    run_across(ONE_ALONE, body)


def test_every_listed_interface_carries_its_share():
    x = torch.ones(8 << 20)

    def body(rank, hosts):
        before = [bytes_sent(index) for index in range(2)]
        dist.all_reduce(x)
        assert x.eq(2).all()
        check_messages(rank, 2)
        dist.barrier()
        for index in range(2):
            assert bytes_sent(index) - before[index] > 0.4 * x.nbytes

    run_across((0, 1), body, interfaces=2)


def test_idle_groups_share_gloos_thread_and_sleep():
    def body(_rank, _hosts):
        groups = [dist.new_group() for _ in range(40)]
        time.sleep(0.2)
        before = time.process_time()
        time.sleep(1)
        share = time.process_time() - before
        for group in groups:
            dist.barrier(group)
        return share

    assert max(run_across((0, 1), body)) < 0.04


def test_ddp_and_fsdp2_train_under_torchrun():
    with Hosts(2) as hosts, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        launchers = [
            subprocess.Popen(
                [
                    *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2"),
                    *(f"--nproc-per-node={2 - host}", f"--node-rank={host}"),
                    *(f"--master-addr={hosts.address(0)}", f"--master-port={port}"),
                    Path(__file__).with_name("train_across_hosts.py"),
                ],
                preexec_fn=functools.partial(hosts.enter, host),
                stdout=subprocess.PIPE,
                text=True,
            )
            for host in range(2)
        ]
        try:
            outputs = [launcher.communicate(timeout=150)[0] for launcher in launchers]
        finally:
            for launcher in launchers:
                launcher.terminate()
    assert [launcher.returncode for launcher in launchers] == [0, 0]
    assert "".join(outputs).count("trained by hierarchical") == 3
