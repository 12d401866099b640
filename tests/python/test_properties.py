"""Seeded random calls over operation, dtype, shape, strides and rank count."""

import math
import random

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from values import REDUCIBLE, assert_same, ops_for, reduced, values

SHAPES = [(), (0,), (1,), (3, 0), (7,), (2, 3), (5, 1, 3), (33, 17), (9001,), (301, 233)]


class Trial:
    """One call's tensors. `agreed` draws the same on every rank, and `own` does not."""

    def __init__(self, seed, rank, size, conjugates):
        self.seed, self.rank, self.size = seed, rank, size
        self.agreed, self.own = random.Random(seed), random.Random(seed * 100 + rank + 1)
        self.dtype = self.agreed.choice(REDUCIBLE)
        self.op = self.agreed.choice(ops_for(self.dtype))
        self.shape = self.agreed.choice(SHAPES)
        self.root = self.agreed.randrange(size)
        self.peers = range(size)
        self.conjugates = conjugates and self.dtype.is_complex
        self.expectations = []

    def value(self, giver, taker=0, shape=None):
        return values(self.shape if shape is None else shape, self.dtype, self.seed, giver, taker)

    def uneven(self, *key):
        return (hash((self.seed, *key)) % 4, *self.shape)

    def sum(self, taker=0, shape=None):
        return reduced([self.value(giver, taker, shape) for giver in self.peers], self.op)

    def input(self, tensor):
        return self.output(tensor, start=tensor)

    def output(self, expected, start=None):
        """A view in a random layout. It must end as `expected`, and the rest of its base as is."""
        shape = expected.shape
        count = math.prod(shape)
        layout = self.own.choice(["plain", "offset", "strided", "transposed", "conjugate"])

        def view_of(base):
            if layout == "strided":
                return base[: 2 * count : 2].view(shape)
            if layout == "transposed":
                return base[:count].view(shape[::-1]).permute(tuple(range(len(shape)))[::-1])
            return base[layout == "offset" :][:count].view(shape)

        base = values((2 * count + 1,), self.dtype, -1)
        if start is not None:
            view_of(base).copy_(start)
        after = base.clone()
        view_of(after).copy_(expected)
        if layout == "conjugate" and self.conjugates:
            base = base.conj().resolve_conj().conj()
        self.expectations.append((base, after))
        return view_of(base)


def all_reduce(t, **how):
    return dist.all_reduce(t.output(t.sum(), start=t.value(t.rank)), t.op, **how)


def reduce(t, **how):
    own = t.value(t.rank)
    return dist.reduce(t.output(t.sum() if t.rank == t.root else own, own), t.root, t.op, **how)


def reduce_scatter(t, **how):
    inputs = [t.input(t.value(t.rank, peer, t.uneven(peer))) for peer in t.peers]
    return dist.reduce_scatter(t.output(t.sum(t.rank, t.uneven(t.rank))), inputs, t.op, **how)


def reduce_scatter_tensor(t, **how):
    whole = t.input(torch.stack([t.value(t.rank, peer) for peer in t.peers]))
    return dist.reduce_scatter_tensor(t.output(t.sum(t.rank)), whole, t.op, **how)


def broadcast(t, **how):
    return dist.broadcast(t.output(t.value(t.root), start=t.value(t.rank)), t.root, **how)


def all_gather(t, **how):
    parts = [t.value(peer, shape=t.uneven(peer)) for peer in t.peers]
    return dist.all_gather([t.output(part) for part in parts], t.input(parts[t.rank]), **how)


def all_gather_into_tensor(t, **how):
    whole = t.output(torch.stack([t.value(peer) for peer in t.peers]))
    return dist.all_gather_into_tensor(whole, t.input(t.value(t.rank)), **how)


def gather(t, **how):
    outputs = [t.output(t.value(peer)) for peer in t.peers] if t.rank == t.root else None
    return dist.gather(t.input(t.value(t.rank)), outputs, t.root, **how)


def scatter(t, **how):
    inputs = [t.input(t.value(t.root, peer)) for peer in t.peers] if t.rank == t.root else None
    return dist.scatter(t.output(t.value(t.root, t.rank)), inputs, t.root, **how)


def _pieces(t):
    given = [t.value(t.rank, peer, t.uneven(t.rank, peer)) for peer in t.peers]
    return given, [t.value(peer, t.rank, t.uneven(peer, t.rank)) for peer in t.peers]


def all_to_all(t, **how):
    given, taken = _pieces(t)
    return dist.all_to_all([t.output(x) for x in taken], [t.input(x) for x in given], **how)


def all_to_all_single(t, **how):
    given, taken = _pieces(t)
    rows = [len(x) for x in taken], [len(x) for x in given]
    return dist.all_to_all_single(
        t.output(torch.cat(taken)), t.input(torch.cat(given)), *rows, **how
    )


def send_and_receive(t, async_op):
    del async_op
    previous = (t.rank - t.root) % t.size
    # dist.isend refuses the rank itself on some versions of torch.
    group = dist.group.WORLD
    send = group.send([t.input(t.value(t.rank))], (t.rank + t.root) % t.size, t.seed)
    receive = group.recv([t.output(t.value(previous))], previous, t.seed)
    send.wait()
    return receive


REDUCTIONS = [all_reduce, reduce, reduce_scatter, reduce_scatter_tensor]
MOVES = [broadcast, all_gather, all_gather_into_tensor, gather, scatter, all_to_all]
MOVES += [all_to_all_single, send_and_receive]
# Torch's other functions refuse a conjugate before any backend sees it.
TAKE_CONJUGATES = [reduce, reduce_scatter, reduce_scatter_tensor, gather, send_and_receive]


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7])
def test_random_calls_give_exactly_the_reference(size):
    calls = REDUCTIONS * 2 + MOVES

    def body(rank):
        for seed in range(1000 * size, 1000 * size + 1280 // size):
            call = calls[seed % len(calls)]
            trial = Trial(seed, rank, size, conjugates=call in TAKE_CONJUGATES)
            if work := call(trial, async_op=trial.own.random() < 0.5):
                work.wait()
            for actual, expected in trial.expectations:
                assert_same(actual, expected, (call.__name__, seed, trial.op, trial.shape))

    run_ranks(size, body)
