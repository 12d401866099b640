"""Every way to make, use and end a group."""

import os
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import run_processes, run_ranks
from stores import FolderStore
from torch.distributed.device_mesh import init_device_mesh

import shoal


def sum_of_ranks(group=None):
    tensor = torch.tensor(dist.get_rank())
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("way", ["file", "tcp", "env", "torch store", "python store", "by device"])
def test_init_then_destroy_then_init_again(way, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as held:  # So that the two ports differ.
        ports = [held.getsockname()[1], free_port()]

    def body(rank):
        for attempt, port in enumerate(ports):
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            path = f"{tmp_path}/store{attempt}"
            how = {
                "file": lambda: {"init_method": f"file://{path}"},  # noqa: B023
                "tcp": lambda: {"init_method": f"tcp://127.0.0.1:{port}"},  # noqa: B023
                "torch store": lambda: {"store": dist.FileStore(f"{tmp_path}/kept", 100)},
                "python store": lambda: {"store": FolderStore(tmp_path)},
            }.get(way, dict)()
            name = "cpu:shoal" if way == "by device" else "shoal"
            dist.init_process_group(name, rank=rank, world_size=3, **how)
            assert dist.get_backend() == name
            assert sum_of_ranks() == 3
            dist.monitored_barrier()
            dist.destroy_process_group()

    run_processes(3, body)


def test_torchrun(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import torch, torch.distributed as dist\n"
        "if torch.__version__ < (2, 14):\n"
        "    import shoal\n"
        "dist.init_process_group('shoal')\n"
        "x = torch.tensor(dist.get_rank() + 1)\n"
        "dist.all_reduce(x)\n"
        "print(f'sum {x.item()}\\n', end='')\n"
    )
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *address,
        "--nproc-per-node=2",
        script,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert (done.returncode, done.stdout) == (0, "sum 3\nsum 3\n"), done.stderr


def test_import_starts_no_thread():
    count = "len(os.listdir('/proc/self/task'))"
    code = f"import os, torch; before = {count}; import shoal; assert {count} == before"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_subgroups_overlap_and_name_ranks_as_the_job_does():
    def body(rank):
        low, odd, alone = (dist.new_group(ranks) for ranks in ([0, 1, 2], [1, 3], [2]))
        pair, _ = dist.new_subgroups(2)
        assert sum_of_ranks(pair) == [1, 5][rank // 2]
        if rank < 3:
            assert sum_of_ranks(low) == 3
        if rank == 2:
            assert sum_of_ranks(alone) == 2
        if rank % 2 == 1:
            tensor = torch.tensor(rank)
            dist.broadcast(tensor, src=3, group=odd)
            assert tensor == 3
            with pytest.raises(dist.DistBackendError, match=r"rank 3 \(number 1 in its group\)"):
                dist.all_reduce(torch.ones(rank), group=odd)
        assert sum_of_ranks() == 6

    run_ranks(4, body)


def test_device_mesh_and_split():
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
        assert dist.get_backend(mesh.get_group("rows")) == "shoal"
        assert sum_of_ranks(mesh.get_group("rows")) == [2, 4][rank % 2]
        half = dist.group.WORLD.split_group([0, 1] if rank < 2 else [2, 3])
        assert sum_of_ranks(half) == [1, 5][rank // 2]

    run_ranks(4, body)


def test_gloo_groups_work_beside_it():
    def body(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        gloo = dist.new_group(backend="gloo")
        dist.monitored_barrier(gloo)
        assert sum_of_ranks(gloo) == sum_of_ranks() == 1

    run_ranks(2, body)


def test_set_timeout():
    def body(rank):
        group = dist.new_group()
        group.set_timeout(timedelta(milliseconds=100))
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match="100ms.*rank 1"):
                dist.barrier(group)
        dist.barrier()

    run_ranks(2, body)


def test_destroy_finishes_the_calls_in_flight():
    def body(rank):
        tensor = torch.ones(100_000)
        time.sleep(0.05 * rank)
        dist.all_reduce(tensor, async_op=True)
        dist.destroy_process_group()
        assert tensor.eq(2).all()

    run_ranks(2, body)


def test_file_store_is_a_torch_store(tmp_path):
    path = tmp_path / "store"
    store = shoal.FileStore(path, 1)
    assert isinstance(store, dist.Store) and store.path == str(path)
    assert path.stat().st_mode & 0o777 == 0o600
    store.set("a", b"\0\xff")
    store.append("a", "z")
    assert store.get("a") == b"\0\xffz"
    assert (store.add("n", 5), store.add("n", -2), store.get("n")) == (5, 3, b"3")
    assert store.compare_set("c", "", "first") == store.compare_set("c", "no", "x") == b"first"
    assert store.check(["a", "n"]) and store.num_keys() == 3
    assert store.delete_key("a") and not store.delete_key("a") and not store.check(["a"])
    assert dist.PrefixStore("p", store.clone()).add("k", 1) == 1
    store.set_timeout(timedelta(milliseconds=20))
    for wait in (lambda: store.get("absent"), lambda: store.wait(["n", "absent"])):
        with pytest.raises(dist.DistStoreError, match="absent"):
            wait()
    store = None
    assert not path.exists()


def test_file_store_refuses_a_bad_path_and_leaves_it_alone(tmp_path):
    foreign = tmp_path / "notes.txt"
    foreign.write_text("not a store")
    for path in (foreign, tmp_path / "missing" / "store", tmp_path):
        with pytest.raises(dist.DistStoreError, match=str(path)):
            shoal.FileStore(path, 2)
    assert foreign.read_text() == "not a store"


def test_demo():
    demo = Path(__file__).parents[2] / "examples" / "train_ddp.py"
    done = subprocess.run([sys.executable, demo], capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    assert "match single-process training" in done.stdout
