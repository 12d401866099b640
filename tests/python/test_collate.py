"""shoal.collate against torch's default."""

import collections

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_flatten
from torch.utils.data import DataLoader, default_collate

import shoal

Point = collections.namedtuple("Point", "x y")


def sample(index):
    return {
        "image": torch.arange(6.0).view(2, 3).t() + index,
        "mixed": torch.tensor(index, dtype=torch.float64 if index % 2 else torch.int8),
        "none": torch.empty(0, 2),
        "array": np.full(3, index, dtype=np.int16),
        "nested": [Point(index, index / 2), (np.float32(index), bool(index % 2))],
        "name": f"sample {index}",
    }


def assert_batch(batch, samples):
    (leaves, structure), (expected, expected_structure) = map(
        tree_flatten, (batch, default_collate(samples))
    )
    assert structure == expected_structure
    for leaf, wanted in zip(leaves, expected, strict=True):
        if isinstance(wanted, str):
            assert leaf == wanted
        else:
            assert shoal.is_shared(leaf)
            torch.testing.assert_close(leaf, wanted, rtol=0, atol=0)


def refuse_torchs_shared_memory(worker):
    def refuse(*args):
        raise AssertionError("a batch went through /dev/shm")

    for name in ("_share_fd_cpu_", "_share_filename_cpu_", "_new_shared"):
        setattr(torch.UntypedStorage, name, refuse)


@pytest.mark.parametrize("method", [None, "fork", "spawn"])
def test_loader_gives_the_default_batches_without_dev_shm(method):
    samples = [sample(index) for index in range(14)]
    loader = DataLoader(
        range(14),
        batch_size=4,
        collate_fn=collate_indices,
        num_workers={None: 0, "fork": 2, "spawn": 1}[method],
        multiprocessing_context=method,
        worker_init_fn=refuse_torchs_shared_memory,
        timeout=120 if method else 0,
    )
    batches = list(loader)  # They outlive the workers.
    assert len(batches) == 4
    for index, batch in enumerate(batches):
        assert_batch(batch, samples[4 * index : 4 * index + 4])


def collate_indices(indices):
    return shoal.collate([sample(index) for index in indices])


def collate_and_report(batch):
    return shoal.collate(batch), shoal.stats()["allocator"]


def test_workers_reuse_the_batches_that_were_dropped():
    dataset = torch.ones(1, 1 << 16).expand(200, -1)
    loader = DataLoader(
        dataset, 4, num_workers=1, collate_fn=collate_and_report, multiprocessing_context="fork"
    )
    for batch, figures in loader:
        assert batch.eq(1).all()
        assert figures["lent_bytes"] + figures["cached_bytes"] <= 8 << 20


def test_errors_are_torchs():
    with pytest.raises(RuntimeError, match="equal size"):
        shoal.collate([torch.ones(2), torch.ones(3)])
    with pytest.raises(TypeError, match="default_collate"):
        shoal.collate([object()])


def test_gradients_flow_as_by_default():
    leaf = torch.ones(2, requires_grad=True)
    shoal.collate([leaf, leaf * 2]).sum().backward()
    assert leaf.grad.tolist() == [3, 3]
