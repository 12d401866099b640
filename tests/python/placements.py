"""Runs a group that spans hosts, and checks its calls. A placement lists each rank's host."""

import os
import tempfile

import torch
import torch.distributed as dist
from hosts import Hosts
from ranks import join, run_processes

INTERLEAVED = (0, 1, 0, 1, 0)
ONE_ALONE = (0, 1, 0, 2, 1)
ALL_ALONE = (0, 1, 2)
# Beyond the first message, and then beyond the pipeline's three blocks.
COUNTS = (0, 1, 1001, 70_001, 900_001)


def run_across(placement, body, killed=(), **options):
    """Runs `body(rank, hosts)` on every rank of the default group."""
    with Hosts(max(placement) + 1, **options) as hosts, tempfile.TemporaryDirectory() as folder:

        def run(rank):
            hosts.enter(placement[rank])
            join(os.path.join(folder, "store"), rank, len(placement))
            result = body(rank, hosts)
            if dist.is_initialized():
                dist.destroy_process_group()
            return result

        return run_processes(len(placement), run, killed)


def values(seed, count, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return ((torch.arange(count) * (2 * seed + 1) + seed) % 251 - 100).to(dtype)


def check_collectives(rank, size, count):
    root = count % size
    total = sum(values(r, count) for r in range(size))
    dist.all_reduce(x := values(rank, count))
    assert torch.equal(x, total)
    dist.reduce(x := values(rank, count), root)
    assert torch.equal(x, total if rank == root else values(rank, count))
    dist.broadcast(x := values(rank, count), root)
    assert torch.equal(x, values(root, count))

    def part(giver, taker):
        return values(giver * size + taker, count * ((giver + taker) % 3) // 4)

    def expect(parts, call):
        outputs = [torch.empty_like(p) for p in parts]
        call(outputs)
        assert all(map(torch.equal, outputs, parts))

    peers = range(size)
    expect([part(r, 0) for r in peers], lambda out: dist.all_gather(out, part(rank, 0)))
    expect(
        [part(r, rank) for r in peers],
        lambda out: dist.all_to_all(out, [part(rank, r) for r in peers]),
    )
    expect(
        [size * part(0, rank)], lambda out: dist.reduce_scatter(out[0], [part(0, r) for r in peers])
    )
    expect(
        [values(r, count) for r in peers if rank == root],
        lambda out: dist.gather(values(rank, count), out or None, root),
    )
    inputs = [values(r, count) for r in peers if rank == root]
    expect([values(rank, count)], lambda out: dist.scatter(out[0], inputs or None, root))


def check_messages(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    sends = [dist.isend(values(rank + tag, n), after, tag=tag) for tag, n in enumerate(COUNTS)]
    for tag, count in reversed(list(enumerate(COUNTS))):
        dist.recv(x := torch.empty(count), before, tag=tag)
        assert torch.equal(x, values(before + tag, count))
    for send in sends:
        send.wait()
    if rank != 0:
        dist.send(torch.tensor([rank]), 0, tag=9)
        return
    x = torch.tensor([0])
    heard = {(dist.recv(x, tag=9), x.item()) for _ in range(size - 1)}
    assert heard == {(r, r) for r in range(1, size)}
