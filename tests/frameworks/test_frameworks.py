"""Programs that know nothing of Shoal give the same results when it stands in for Gloo.

Training runs on two ranks, where the order of a sum can't matter, so results must be equal exactly.
"""

import os
import re

import pytest
from launch import HERE, NO_TELEMETRY, launch

ANNOUNCEMENT = "shoal: standing in for Gloo"
TORCHRUN = "python -m torch.distributed.run --nproc-per-node"


def assert_carried_by_shoal(run, operations):
    print(run.calls, run.routes)
    assert run.backends == {"shoal"}
    assert set(operations) <= set(run.calls)
    assert not run.routes & {"gloo", "nccl"}


@pytest.fixture
def compare(tmp_path):
    """Runs a command on Gloo and then on Shoal, and returns the ranks' results, which are equal."""

    def compare(command, operations, ranks=2):
        gloo = launch(command, tmp_path / "gloo", replace_gloo=False)
        assert gloo.backends == {"ProcessGroupGloo"}
        assert len(gloo.results) == ranks
        ours = launch(command, tmp_path / "replaced", replace_gloo=True)
        assert_carried_by_shoal(ours, operations)
        assert ours.processes == ranks
        assert ours.output.count(ANNOUNCEMENT) == 1
        assert ours.results == gloo.results
        return ours.results

    return compare


def test_transformers_generation(compare):
    os.environ.update(NO_TELEMETRY)
    from huggingface_hub import snapshot_download

    # The program itself has no network.
    files = ["*.json", "merges.txt", "model.safetensors"]
    snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    command = f"{TORCHRUN} 3 programs/transformers_generate.py"
    for result in compare(command, ["all_reduce"], ranks=3):
        assert "Paris" in result["text"]


def test_transformers_trainer(compare):
    command = f"{TORCHRUN} 2 programs/transformers_trainer.py"
    for result in compare(command, ["all_reduce", "all_gather", "broadcast"]):
        assert result["resumed"] == result["whole"]


def test_accelerate(compare):
    command = f"{TORCHRUN} 2 programs/accelerate_train.py"
    first, second = compare(command, ["all_reduce", "all_gather", "broadcast", "barrier"])
    assert first == second
    assert len(first["predictions"]) == 37


def test_lightning(compare):
    command = "python programs/lightning_train.py"
    first, second = compare(command, ["all_reduce", "all_gather", "broadcast", "barrier"])
    assert first["weights"] == second["weights"]


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed(compare, stage):
    command = f"DS_ACCELERATOR=cpu {TORCHRUN} 2 programs/deepspeed_zero.py --stage {stage}"
    first, second = compare(command, ["all_gather", {2: "all_reduce", 3: "reduce_scatter"}[stage]])
    assert first["weights"] == second["weights"]


def test_torchrec(compare, tmp_path):
    program = "programs/torchrec_train.py"
    results = compare(f"{TORCHRUN} 2 {program}", ["all_to_all", "all_reduce"])
    assert [result["exchanged"] for result in results] == [[0, 1, 10, 11], [2, 3, 12, 13]]

    # Under Shoal's own name too: TorchRec skips the exchange if it takes a group for a fake one.
    with_shoal = f"import runpy, shoal; runpy.run_path('{program}')"
    command = f'{TORCHRUN} 2 --no-python python -c "{with_shoal}" shoal'
    named = launch(command, tmp_path / "named", replace_gloo=False)
    assert named.results == results
    assert_carried_by_shoal(named, ["all_to_all", "all_reduce"])


def test_vllm(compare):
    command = f"VLLM_TARGET_DEVICE=cpu {TORCHRUN} 2 programs/vllm_groups.py"
    for result in compare(command, ["all_reduce", "all_gather", "broadcast", "send", "recv"]):
        assert result["unfinished"] == [True, False]
        assert result["cache size"] == 999


def test_pytorch_suite(tmp_path):
    command = f"python '{HERE.parent}/conformance/run.py' --backend gloo"
    run = launch(command, tmp_path / "replaced", replace_gloo=True, timeout=1800)
    assert_carried_by_shoal(run, ["all_reduce", "all_gather", "broadcast", "send", "recv"])
    ran, skipped = re.search(r"Ran (\d+) tests.*OK \(skipped=(\d+)\)", run.output, re.S).groups()
    assert int(ran) - int(skipped) == 111  # As many as pass on Gloo.
