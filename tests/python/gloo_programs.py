"""Programs for Gloo that know nothing of Shoal. Runs each on 3 ranks, and prints their results."""

import json
import os
import signal
import sys
import tempfile
import time
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroupGloo

SIZE = 3
PROGRAMS = {}
# Gloo answers these with garbage, an abort or a hang, so they run only on Shoal.
FAULTY = {}


def program(function):
    PROGRAMS[function.__name__] = function


def faulty(function):
    FAULTY[function.__name__] = function


def of(*values):
    return torch.tensor(values)


def zeros(count, size=1):
    return [torch.zeros(size) for _ in range(count)]


def cpu_backend(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("cpu"))


def total(group):
    group.allreduce([x := of(1.0 + group.rank())]).wait()
    return x


@program
def names(rank, store):
    groups = [
        dist.new_group(backend=name) for name in (None, "gloo", "cpu:gloo", "cpu:gloo,cuda:gloo")
    ]
    groups.append(dist.new_group([2, 0], backend="gloo"))
    return [
        (
            dist.get_backend(group),
            group.name(),
            cpu_backend(group).name(),
            isinstance(cpu_backend(group), ProcessGroupGloo),
            cpu_backend(group).options.global_ranks_in_group,
            total(group),
        )
        for group in groups
        if group != dist.GroupMember.NON_GROUP_MEMBER
    ]


@program
def options_and_setters(rank, store):
    options = ProcessGroupGloo._Options()
    options._devices = [ProcessGroupGloo.create_device(interface="lo")]
    options._timeout, options._threads = timedelta(seconds=50), 4
    backend = ProcessGroupGloo(store, rank, SIZE, options)
    before = backend.options._timeout
    backend._set_default_timeout(timedelta(seconds=70))
    backend._set_sequence_number_for_group()
    dist.group.WORLD._enable_collectives_timing()
    kept = backend.options
    return before, kept._timeout, kept._threads, len(kept._devices), total(backend)


@program
def stateless_group(rank, store):
    backend = ProcessGroupGloo(store=store, rank=rank, size=SIZE, timeout=timedelta(seconds=50))
    group, kind = dist.ProcessGroup(store, rank, SIZE), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, backend)
    dist.all_reduce(x := of(1.0), group=group)
    return x


@program
def subclass(rank, store):
    class Own(ProcessGroupGloo):
        pass

    backend = Own(store, rank, SIZE)
    return type(backend).__name__, total(backend)


@program
def blocking_call_gives_a_work(rank, store):
    options = dist.AllreduceOptions()
    options.asyncOp = False
    work = dist.group.WORLD.allreduce([of(1.0)], options)
    return work.wait(), work.get_future().wait()


@program
def receive_into_a_larger_buffer(rank, store):
    if rank == 0:
        return [dist.send(torch.ones(count), peer) for count in (0, 2, 100_000) for peer in (1, 2)]
    dtype = torch.float32 if rank == 1 else torch.uint8
    buffers = [torch.full((500_000,), 7, dtype=dtype) for _ in range(3)]
    for buffer in buffers:
        dist.recv(buffer, 0)
    return [buffer.unique(return_counts=True) for buffer in buffers]


@program
def only_rank_0_enforces_the_monitored_timeout(rank, store):
    time.sleep(0.5 * (rank == 0))
    dist.monitored_barrier(timeout=timedelta(seconds=60 if rank == 0 else 0.05))


@program
def several_tensors_on_each_rank(rank, store):
    group, options = dist.group.WORLD, dist.BroadcastOptions()
    options.rootRank, options.rootTensor = 1, 1
    sums, highest, copies = ([of(1.0 + rank), of(10.0 - rank)] for _ in range(3))
    gathered = [zeros(2 * SIZE), zeros(2 * SIZE)]
    sparse = [of(1.0, 0).to_sparse(), of(0, 2.0).to_sparse()]
    group.allgather(gathered, sums).wait()
    group.allreduce(sums).wait()
    group.allreduce(highest, dist.ReduceOp.MAX).wait()
    group.broadcast(copies, options).wait()
    group.allreduce(sparse).wait()
    return sums, highest, copies, gathered, [tensor.to_dense() for tensor in sparse]


@program
def values_of_futures(rank, store):
    own, mine = of(1.0 + rank), rank == 0
    works = [
        dist.all_reduce(own.clone(), async_op=True),
        dist.broadcast(own.clone(), 1, async_op=True),
        dist.all_gather(zeros(SIZE), own, async_op=True),
        dist.all_gather_into_tensor(torch.zeros(SIZE), own, async_op=True),
        dist.gather(own, zeros(SIZE) if mine else None, async_op=True),
        dist.scatter(own.clone(), [of(4.0), of(5.0), of(6.0)] if mine else None, async_op=True),
        dist.all_to_all_single(torch.zeros(SIZE), torch.arange(3.0) + rank, async_op=True),
        dist.barrier(async_op=True),
    ]
    return [work.get_future().wait() for work in works]


@program
def inputs_overlap_outputs(rank, store):
    gathered, reduced = torch.arange(6.0) + 10 * rank, torch.arange(6.0) + 10 * rank
    dist.all_gather_into_tensor(gathered, gathered[1:3])
    dist.reduce_scatter_tensor(reduced[1:3], reduced)
    parts = [torch.full((40_000,), 1.0 + rank), *zeros(2, 40_000)]
    dist.all_gather(parts, parts[0])
    return gathered, reduced[1:3], [part.unique() for part in parts]


@program
def empty_tensors_have_any_dtype(rank, store):
    dist.broadcast(torch.zeros(0, dtype=torch.int64 if rank else torch.float32), 0)
    splits = [0, 1, 1] if rank else [0, 0, 0]
    given = of(rank, rank) if rank else of()
    dist.all_to_all_single(taken := torch.empty_like(given), given, splits, splits)
    return taken


@program
def one_rank_recovers_from_a_bad_argument(rank, store):
    try:
        if rank == 0:
            dist.all_gather(zeros(SIZE, 2), of(1.0), async_op=True)
    except RuntimeError:
        return "raised at once", total(dist.group.WORLD)
    return total(dist.group.WORLD)


@program
def input_of_reduce_scatter_is_reused_at_once(rank, store):
    whole, part = torch.arange(6.0) + rank, torch.zeros(2)
    if rank > 0:
        store.wait(["reused"])
    work = dist.reduce_scatter_tensor(part, whole, async_op=True)
    whole.zero_()
    store.set("reused", "")
    work.wait()
    return part


def all_to_all_ignores_shapes(rank, store):
    given = torch.arange(6.0).add(10 * rank).view(1, 6)
    dist.all_to_all_single(taken := torch.empty_like(given), given)
    return taken


if torch.__version__ < (2, 14):  # Gloo has refused this since.
    program(all_to_all_ignores_shapes)


@program
def callbacks_have_run(rank, store):
    def start(name):
        if rank > 0:
            store.wait([name])
        work = dist.all_reduce(x := of(1.0), async_op=True)
        if rank == 0:  # Its call is still pending, so the callback runs on another thread.
            work.get_future().then(lambda _: (time.sleep(0.2), x.neg_()))
            store.set(name, "")
        return work, x

    _, before_barrier = start("barrier")
    dist.barrier()
    seen = before_barrier.item()
    work, polled = start("poll")
    while not work.is_completed():
        time.sleep(0.001)
    return seen, polled.item()


@program
def receive_stands_by_for_a_rank_that_leaves(rank, store):
    group = dist.new_group()
    standing = dist.irecv(torch.zeros(1), 0, group, tag=9) if rank > 0 else None
    dist.barrier()
    if rank == 0:
        return dist.destroy_process_group(group)
    time.sleep(0.3)  # For a backend to notice that rank 0 has left.
    message = of(float(rank))
    dist.send(message, 2, group) if rank == 1 else dist.recv(message, 1, group)
    return message, standing is not None


@program
def profile(rank, store):
    with torch.autograd.profiler.profile() as profiler:
        dist.all_reduce(of(1.0))
        dist.broadcast(of(1.0), 0)
    return sorted({event.name for event in profiler.function_events if "gloo" in event.name})


@faulty
def sizes_differ(rank, store):
    dist.all_reduce(torch.ones(1 + (rank == 2)))


@faulty
def dtypes_differ(rank, store):
    dist.broadcast(torch.ones(1, dtype=torch.int32 if rank == 2 else torch.float32), 0)


@faulty
def message_is_too_long(rank, store):
    if rank < 2:
        (dist.recv if rank else dist.send)(torch.ones(2 - rank), 1 - rank)
    dist.barrier()


def run_rank(function, rank, folder):
    signal.alarm(120)
    store = dist.FileStore(str(folder / "store"), SIZE)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=SIZE)
    try:
        result = repr(function(rank, dist.PrefixStore("own", store)))
        dist.barrier()
    except RuntimeError as error:
        result = f"error: {error}"
    shoal = sys.modules.get("shoal")
    carried = shoal is not None and bool(shoal.stats()["operations"])
    (folder / str(rank)).write_text(json.dumps([result, carried]))
    dist.destroy_process_group()


def run(function):
    with tempfile.TemporaryDirectory() as name:
        folder, children = Path(name), []
        for rank in range(SIZE):
            if (child := os.fork()) == 0:
                try:
                    run_rank(function, rank, folder)
                except BaseException as error:
                    (folder / str(rank)).write_text(json.dumps([f"failed: {error!r}", False]))
                os._exit(0)
            children.append(child)
        assert [os.waitpid(child, 0)[1] for child in children] == [0] * SIZE, function
        return [json.loads((folder / str(rank)).read_text()) for rank in range(SIZE)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    chosen = PROGRAMS | FAULTY if sys.argv[1:] == ["faulty"] else PROGRAMS
    print(json.dumps({name: run(function) for name, function in chosen.items()}))
