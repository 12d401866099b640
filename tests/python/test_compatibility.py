"""Where torch tests a backend's name, type or devices, Shoal behaves as Gloo does."""

import math
import os
import subprocess
import sys
import tempfile
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from faults import Flags
from ranks import run_processes
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.nn.parallel import DistributedDataParallel

import shoal

pytestmark = pytest.mark.skipif("TEST_ON_GPU" in os.environ, reason="is about the CPU alone")


def run_on(backend, body, size=2, timeout=timedelta(seconds=120)):
    with tempfile.TemporaryDirectory() as folder:

        def run(rank):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            store = shoal.FileStore(os.path.join(folder, "store"), size)
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=size, timeout=timeout
            )
            return body(rank)

        return run_processes(size, run)


def assert_as_on_gloo(body, size=2):
    expected = run_on("gloo", body, size)
    assert run_on("shoal", body, size) == expected
    assert run_on("cpu:shoal", body, size) == expected


@pytest.mark.parametrize("backend", ["shoal", "cpu:shoal"])
def test_no_group_is_taken_for_a_fake_one(backend):
    def body(rank):
        groups = [dist.group.WORLD, dist.new_group(), dist.new_group([1, 0])]
        groups.append(dist.group.WORLD.split_group([0, 1], group_name="split"))
        return {(g._get_backend_name(), g._get_sequence_number_for_group()) for g in groups}

    assert run_on(backend, body) == [{("gloo", 0)}] * 2


def test_ddp_logs_the_group_as_it_logs_gloos():
    def body(rank):
        logged = DistributedDataParallel(torch.nn.Linear(1, 1))._get_ddp_logging_data()
        dist.barrier()
        return logged["backend_name"], logged.get("gloo_num_threads")

    assert_as_on_gloo(body)


def test_ddp_trains_under_the_debug_wrapper():
    def body(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        model = DistributedDataParallel(torch.nn.Linear(1, 1), process_group=dist.new_group())
        model(torch.ones(1) * rank).backward()
        dist.barrier()
        return model.module.weight.grad.item(), model.process_group._get_backend_name()

    assert run_on("shoal", body) == [(0.5, "ucc")] * 2


def test_each_device_keeps_its_own_backend_beside_gloo():
    def body(rank):
        group = dist.group.WORLD
        return [group._get_backend(torch.device(device)).name() for device in ("cpu", "cuda")]

    assert run_on("cpu:shoal,cuda:gloo", body) == [["shoal", "gloo"]] * 2
    assert run_on("cpu:gloo,cuda:shoal", body) == [["gloo", "shoal"]] * 2


def test_sharded_tensor_stays_on_the_cpu():
    def body(rank):
        spec = ChunkShardingSpec(dim=0, placements=["rank:0/cpu", "rank:1/cpu"])
        tensor = sharded_tensor.full(spec, (4, 2), rank + 1.0)
        whole = torch.zeros(4, 2) if rank == 0 else None
        tensor.gather(0, whole)
        devices = str(tensor.device), str(tensor.to(torch.float64).device)
        dist.barrier()
        return devices, whole is None or whole.tolist()

    assert_as_on_gloo(body, 3)


def test_branches_on_the_backend_give_gloos_results():
    def body(rank):
        x = torch.full((2,), 1.0 + rank, requires_grad=True)
        outputs = [
            *differentiable.all_to_all([torch.empty(2) for _ in range(2)], [x, 2 * x]),
            *differentiable.all_gather(x),
            differentiable.reduce_scatter(torch.empty(2), [x, 3 * x]),
        ]
        sum(output.square().sum() for output in outputs).backward()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            device = dist.distributed_c10d._get_pg_default_device()
        mesh = init_device_mesh("cpu", (2,))
        dist.all_gather_object(objects := [None] * 2, rank, mesh.get_group())
        return [output.tolist() for output in outputs], x.grad.tolist(), str(device), objects

    assert_as_on_gloo(body)


def test_sequence_number_counts_calls_as_they_are_issued():
    def body(rank):
        group, x = dist.group.WORLD, torch.ones(1)
        numbers = [group._get_sequence_number_for_group()]
        for call in [
            lambda: dist.all_reduce(x, async_op=True),
            lambda: dist.broadcast(x, 0, async_op=True),
            lambda: (dist.irecv if rank else dist.isend)(x, 1 - rank),
            lambda: dist.barrier(async_op=True),
        ]:
            work = call()
            numbers.append(group._get_sequence_number_for_group())
            work.wait()
        return numbers

    assert_as_on_gloo(body)


@pytest.mark.parametrize(
    "setter",
    [
        _set_pg_timeout,
        lambda timeout: dist.group.WORLD._get_backend(torch.device("cpu"))._set_default_timeout(
            timeout
        ),
    ],
)
def test_private_setters_change_the_timeout(setter):
    flags = Flags()

    def body(rank):
        if rank == 1:
            return flags.wait(0)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            setter(timedelta(milliseconds=200))
        with pytest.raises(RuntimeError, match="200ms"):
            dist.all_reduce(torch.ones(1))
        flags.set(0)

    run_on("shoal", body)


def test_longest_timeout_never_ends():
    def body(rank):
        def late(call):
            if rank == 1:
                time.sleep(0.05)
            call()

        late(lambda: dist.all_reduce(torch.ones(1)))
        late(lambda: dist.barrier(async_op=True).wait(timedelta.max))
        late(lambda: dist.monitored_barrier(timeout=timedelta.max))
        late(lambda: dist.monitored_barrier(timeout=math.inf))
        dist.group.WORLD.set_timeout(timedelta.max)
        late(dist.barrier)
        late(lambda: dist.barrier(dist.new_group(timeout=timedelta.max)))

    run_on("shoal", body, timeout=timedelta.max)


def test_blocking_call_may_be_a_graphs_input():
    def body(rank):
        x, gathered = torch.ones(2), torch.zeros(4)
        with functional.allow_inflight_collective_as_graph_input_ctx():
            dist.all_reduce(x)
            dist.broadcast(x, 0)
            dist.all_gather(list(gathered.view(2, 2)), x)
            dist.barrier()
            results = [functional.wait_tensor(tensor).tolist() for tensor in (x, gathered)]
        return results, torch._C._distributed_c10d._get_work_registry_size()

    assert_as_on_gloo(body)


OTHER_BACKENDS = """
import sys, torch, torch.distributed as dist
if sys.argv[1] == "with":
    import shoal
    dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()
for name in [None, "gloo", "cpu:gloo", "cpu:gloo,cuda:gloo"][torch.version.cuda is not None:]:
    dist.init_process_group(name, store=dist.HashStore(), rank=0, world_size=1)
    group = dist.group.WORLD
    print(dist.get_backend_config(), group._get_backend_name(), group._has_hooks())
    view = torch.tensor([1 + 2j]).conj().imag
    number = group._get_sequence_number_for_group
    for call in [dist.monitored_barrier, lambda: dist.all_reduce(view), number]:
        try:
            print(call(), view)
        except Exception as error:
            print(repr(error))
    dist.destroy_process_group()
"""


def test_other_backends_behave_as_without_shoal():
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", OTHER_BACKENDS, mode], stdout=subprocess.PIPE, env=environment
        )
        for mode in ("with", "without")
    ]
    with_shoal, without = [run.communicate()[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0]
    assert with_shoal == without
