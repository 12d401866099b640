"""Sharded, tensor-parallel and pipelined programs, each against a single process."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from ranks import run_ranks
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from training import assert_same_weights, backward, batch, make_model, train


def sharded(*shape):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    model = make_model()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


@pytest.mark.parametrize(("size", "shape"), [(3, (3,)), (4, (2, 2))], ids=["FSDP2", "HSDP"])
def test_fully_shard(size, shape):
    def body(rank):
        assert_same_weights(train(sharded(*shape), slice(rank, None, size)), train(make_model()))

    run_ranks(size, body)


def test_tensor_parallel():
    def body(rank):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        model = parallelize_module(make_model(), init_device_mesh("cpu", (3,)), plan)
        assert_same_weights(train(model), train(make_model()))

    run_ranks(3, body)


@pytest.mark.parametrize("schedule", [pipelining.ScheduleGPipe, pipelining.Schedule1F1B])
def test_pipeline(schedule):
    def body(rank):
        parts, alone = make_model(), make_model()
        own = [slice(0, 2), slice(2, 3)][rank]
        stage = pipelining.PipelineStage(parts[own], rank, 2, torch.device("cpu"))
        pipeline = schedule(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
        inputs, targets = batch(0)
        pipeline.step(inputs) if rank == 0 else pipeline.step(target=targets)
        backward(alone, 0)
        torch.testing.assert_close(*([p.grad for p in m[own].parameters()] for m in (parts, alone)))

    run_ranks(2, body)


def test_checkpoint_saved_in_the_background_loads_on_another_number_of_ranks(tmp_path):
    def save(rank):
        model = train(sharded(2), slice(rank, None, 2))
        saving = checkpoint.async_save(
            model.state_dict(), checkpoint_id=tmp_path, process_group=dist.new_group()
        )
        train(model, slice(rank, None, 2))
        saving.result()

    def load(rank):
        model = sharded(3)
        checkpoint.load(model.state_dict(), checkpoint_id=tmp_path)
        assert_same_weights(model, train(make_model()))

    run_ranks(2, save)
    run_ranks(3, load)


@pytest.mark.parametrize("compiler", [None, "aot_eager", "inductor"])
def test_functional_collectives(compiler):
    def program(x):
        group = dist.group.WORLD
        total = functional.all_reduce(x * 2, "sum", group)
        gathered = functional.all_gather_tensor(x, 0, group)
        scattered = functional.reduce_scatter_tensor(x, "avg", 0, group)
        return total + 1, gathered, scattered, functional.all_to_all_single(x, None, None, group)

    def body(rank):
        inputs = torch.arange(8.0).view(2, 4)
        run = torch.compile(program, backend=compiler, fullgraph=True) if compiler else program
        own = slice(2 * rank, 2 * rank + 2)
        expected = (
            inputs.sum(0) * 2 + 1,
            inputs.flatten(),
            inputs.mean(0)[own],
            inputs[:, own].flatten(),
        )
        assert [x.tolist() for x in run(inputs[rank])] == [x.tolist() for x in expected]
        assert torch._C._distributed_c10d._get_work_registry_size() == 0

    run_ranks(2, body)
