"""Each virtual method of torch's `c10d::Backend` is overridden, or is left alone for a reason."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "third_party"))
from locate_torch import locate  # noqa: E402

LEFT_ALONE = {
    "all_gather_single": "it calls _allgather_base",
    "all_gather_single_coalesced": "it calls allgather_into_tensor_coalesced",
    "all_to_all_single": "it calls alltoall_base",
    "gather_into_tensor": "it calls gather_single",
    "reduce_scatter_single": "it calls _reduce_scatter_base",
    "reduce_scatter_single_coalesced": "it calls reduce_scatter_tensor_coalesced",
    "getBoundDeviceId": "NCCL gets the device from eagerConnectSingleDevice",
    "setBoundDeviceId": "as getBoundDeviceId",
    "isInitialized": "the group on the host is ready from the start",
    "supportsCompletionHooks": "only 2.15 has these, for a detail of its flight recorder",
    "registerCompletionHook": "as supportsCompletionHooks",
    "unregisterCompletionHook": "as supportsCompletionHooks",
}


def declared(header, pattern):
    return set(re.findall(pattern, re.sub(r"#.*|//.*|/\*.*?\*/", "", header.read_text())))


def test_every_virtual_method_has_been_decided_on():
    theirs = Path(locate()["headers"]["torch"], "csrc/distributed/c10d/Backend.hpp")
    virtual = declared(theirs, r"\bvirtual\s[^(;]*?(\w+)\(")
    ours = ROOT / "backend/torch/torch_backend.h"
    overridden = declared(ours, r"(\w+)\([^;{]*?\)\s+(?:const\s+)?override\b")
    assert "allreduce" in virtual & overridden
    assert not overridden & set(LEFT_ALONE)
    assert virtual - overridden - set(LEFT_ALONE) == set()
