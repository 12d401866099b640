"""DDP and its companions, each against a single process."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from ranks import join, run_processes, run_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from training import assert_same_weights, backward, make_model, sgd, train


def check_ddp(rank, size, **options):
    model = train(DDP(make_model(), **options), slice(rank, None, size))
    assert_same_weights(model, train(make_model()))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_training(size):
    run_ranks(size, lambda rank: check_ddp(rank, size, bucket_cap_mb=1e-4))


def test_buffers_come_from_rank_0():
    def body(rank):
        module = nn.BatchNorm1d(3)
        module.running_mean.fill_(rank + 1)
        model = DDP(module).eval()
        assert module.running_mean.eq(1).all()
        module.running_var.fill_(rank + 5)
        model(torch.ones(2, 3))
        assert module.running_var.eq(5).all()

    run_ranks(2, body)


def test_no_sync_accumulates():
    def body(rank):
        model, alone = DDP(make_model()), make_model()
        with model.no_sync():
            backward(model, 0, slice(rank, None, 2))
        backward(model, 1, slice(rank, None, 2))
        for step in range(2):
            backward(alone, step)
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, alone)))

    run_ranks(2, body)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.branches = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))

    def forward(self, which):
        return self.branches[which](torch.ones(2)).square().sum()


def test_unused_parameters():
    def body(rank):
        model, alone = DDP(Branches(), find_unused_parameters=True), Branches()
        model(rank).backward()
        ((alone(0) + alone(1)) / 2).backward()
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, alone)))

    run_ranks(2, body)


def test_join_with_uneven_inputs():
    def body(rank):
        model, alone = DDP(make_model()), make_model()
        optimizer = sgd(model.parameters())
        with Join([model], divide_by_initial_world_size=False):
            for step in range(4 if rank else 2):
                optimizer.zero_grad()
                backward(model, step, slice(rank, None, 2) if step < 2 else slice(None))
                optimizer.step()
        assert_same_weights(model, train(alone))

    run_ranks(2, body)


def test_sparse_embeddings():
    def make():
        torch.manual_seed(0)
        return nn.EmbeddingBag(20, 3, sparse=True)

    def body(rank):
        rows = torch.tensor([[1, 4, 4], [4, 9, 2], [7, 1, 19]])
        model, alone = DDP(make()), make()
        model(rows[rank : rank + 1]).square().mean().backward()
        alone(rows).square().mean().backward()
        assert model.module.weight.grad.is_sparse
        torch.testing.assert_close(
            model.module.weight.grad.to_dense(), alone.weight.grad.to_dense()
        )

    run_ranks(3, body)


def test_fp16_hook():
    def body(rank):
        model = DDP(make_model())
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        train(model, slice(rank, None, 2))
        assert_same_weights(model, train(make_model()), rtol=0, atol=1e-3)

    run_ranks(2, body)


@pytest.mark.parametrize("bucket_cap_mb", [25, 1e-4])
def test_powersgd_hook(bucket_cap_mb):
    def body(rank):
        model = DDP(make_model(), bucket_cap_mb=bucket_cap_mb)
        # At the matrices' full rank, the compression loses nothing.
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=12, start_powerSGD_iter=2, min_compression_rate=0
        )
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        model.module[1].register_full_backward_hook(lambda *_: time.sleep(0.02 * rank))
        train(model, slice(rank, None, 2))
        assert state.total_numel_after_compression > 0
        assert_same_weights(model, train(make_model()), rtol=0, atol=1e-4)

    run_ranks(2, body)


def test_zero_redundancy_optimizer():
    def body(rank):
        model = DDP(make_model())
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9
        )
        assert_same_weights(train(model, slice(rank, None, 3), optimizer), train(make_model()))
        optimizer.consolidate_state_dict(to=1)
        assert rank != 1 or len(optimizer.state_dict()["state"]) == 4

    run_ranks(3, body)


def test_debug_level_detail(tmp_path):
    def body(rank):
        os.environ.update(TORCH_DISTRIBUTED_DEBUG="DETAIL", GLOO_SOCKET_IFNAME="lo")
        dist.set_debug_level_from_env()
        join(tmp_path / "store", rank, 2)
        check_ddp(rank, 2)
        dist.monitored_barrier()
        dist.destroy_process_group()

    run_processes(2, body)
