"""Under SHOAL_REPLACE_GLOO, a program for Gloo runs on Shoal and gives the same results."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gloo_programs
import pytest

ANNOUNCEMENT = "shoal: standing in for Gloo"


def start(*arguments, replace="1", **environment):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | environment
    environment["SHOAL_REPLACE_GLOO"] = replace
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def finish(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output, errors


@pytest.fixture(scope="module")
def results():
    script = gloo_programs.__file__
    runs = [start(script, replace="0"), start(script, "faulty")]
    return [json.loads(finish(run)[0].splitlines()[-1]) for run in runs]


@pytest.mark.parametrize("name", gloo_programs.PROGRAMS)
def test_program_gives_what_gloo_gives(results, name):
    on_gloo, on_shoal = (result[name] for result in results)
    assert not any(carried or text.startswith(("error", "failed")) for text, carried in on_gloo)
    assert on_shoal == [[text, True] for text, _ in on_gloo]


@pytest.mark.parametrize("name", gloo_programs.FAULTY)
def test_what_gloo_gets_wrong_is_an_error(results, name):
    assert all("the ranks disagree" in text for text, _ in results[1][name])


UNEDITED = """
import sys, torch, torch.distributed as dist
assert "shoal" not in sys.modules
dist.init_process_group("gloo" if torch.version.cuda else None)
group = dist.new_group(backend="gloo")
dist.all_reduce(x := torch.ones(1000), group=group)
assert x.eq(2).all()
import shoal
print(*shoal.stats(group)["operations"]["all_reduce"])
dist.destroy_process_group()
"""


@pytest.mark.parametrize(("setting", "route"), [("auto", "staged"), ("gloo", "gloo")])
def test_under_torchrun_one_line_says_so(tmp_path, setting, route):
    (script := tmp_path / "unedited.py").write_text(UNEDITED)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    output, errors = finish(start(*torchrun, script, SHOAL_ROUTE=setting))
    assert output.count(route) == 2
    assert errors.count("shoal:") == errors.count(ANNOUNCEMENT) == 1


JOIN = """
import sys, torch.distributed as dist
try:
    store = dist.FileStore(sys.argv[1], 2)
    dist.init_process_group("gloo", store=store, rank=int(sys.argv[2]), world_size=int(sys.argv[3]))
except Exception as error:
    print(repr(error))
print("shoal" in sys.modules)
"""


def test_without_the_variable_shoal_is_not_imported(tmp_path):
    output, errors = finish(start("-c", JOIN, tmp_path / "store", 0, 1, replace=""))
    assert output.splitlines()[-1] == "False" and "shoal" not in errors


@pytest.mark.parametrize("replaced", [0, 1])
def test_rank_with_the_variable_names_one_without(tmp_path, replaced):
    with start("-c", JOIN, tmp_path / "store", 1 - replaced, 2, replace="") as plain:
        try:
            output, _ = finish(start("-c", JOIN, tmp_path / "store", replaced, 2))
        finally:
            plain.kill()
    assert f"rank {1 - replaced} is using Gloo itself" in output and "SHOAL_REPLACE_GLOO" in output


def test_bad_value_and_broken_install_fail_the_group_and_not_the_import(tmp_path):
    Path(tmp_path, "shoal.py").write_text("raise OSError('damaged')")
    broken = f"import sys; sys.path.insert(0, {str(tmp_path)!r})" + JOIN
    runs = [
        start("-c", JOIN, tmp_path / "first", 0, 1, replace="maybe"),
        start("-c", broken, tmp_path / "second", 0, 1),
    ]
    outputs = [finish(run)[0] for run in runs]
    assert 'SHOAL_REPLACE_GLOO is "maybe"' in outputs[0]
    assert "Shoal can't be loaded: damaged" in outputs[1]


OWN_DEVICES = """
import os, sys
os.environ["SHOAL_MACHINE"] = sys.argv[2]
import shoal, torch, torch.distributed as dist
options = dist.ProcessGroupGloo._Options()
options._devices = [dist.ProcessGroupGloo.create_device(interface="lo")]
backend = dist.ProcessGroupGloo(dist.FileStore(sys.argv[1], 2), int(sys.argv[2]), 2, options)
backend.allreduce(x := torch.ones(1)).wait()
backend.barrier().wait()
print(type(backend) is dist.ProcessGroupGloo, x.item())
"""


def test_chosen_devices_between_machines_get_the_real_gloo(tmp_path):
    runs = [start("-c", OWN_DEVICES, tmp_path / "store", rank) for rank in range(2)]
    assert [finish(run)[0].splitlines()[-1] for run in runs] == ["True 2.0"] * 2
