"""With a GPU for each rank, a program computes and asks of NCCL the same as on "nccl"."""

import functools
import re

import pytest
import torch
import torch.distributed as dist
from comparison import REWRITTEN, STARTS, run_job
from programs import PROGRAMS, SIZE


@functools.cache
def outcomes(backend, start):
    """For each rank and step, its results and its NCCL calls. One job runs all of the programs."""

    def body(rank, device, log):
        steps = {"init_process_group": ([], log.take())}
        for name, program in PROGRAMS.items():
            results = [tensor.detach().cpu().tolist() for tensor in program(rank, device)]
            torch.cuda.synchronize()
            steps[name] = results, log.take()
        dist.destroy_process_group()
        return steps | {"destroy_process_group": ([], log.take())}

    try:
        return run_job(backend, SIZE, body, start)
    except AssertionError as error:  # So that the job is not run again for each step.
        return error


def data_calls(log):
    return [re.sub(r" comm\d+ stream\d+", "", call) for call in log if " count " in call]


@pytest.mark.parametrize("step", ["init_process_group", *PROGRAMS, "destroy_process_group"])
@pytest.mark.parametrize("start", STARTS)
def test_same_results_and_calls(start, step):
    jobs = outcomes("nccl", start), outcomes("shoal", start)
    for job in jobs:
        if isinstance(job, AssertionError):
            pytest.fail(str(job) if step == "init_process_group" else "the job failed", False)
    for on_nccl, on_shoal in zip(*jobs, strict=True):
        (expected, expected_calls), (results, calls) = on_nccl[step], on_shoal[step]
        assert step not in PROGRAMS or data_calls(expected_calls)
        if REWRITTEN and start == "set_device_late":
            # The group is connected later and is not bound, so other groups don't split from it.
            if step == "subgroups":
                expected = expected[: len(results)]
                expected_calls = data_calls(expected_calls)[: len(results)]
            calls, expected_calls = data_calls(calls), data_calls(expected_calls)
        assert calls == expected_calls
        assert results == expected
