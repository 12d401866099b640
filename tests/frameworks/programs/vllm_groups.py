"""Makes vLLM's process groups, and passes through them what its workers do. It loads no model."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state, utils

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
result = {}

with set_current_vllm_config(VllmConfig()):
    parallel_state.init_distributed_environment(size, rank, backend="gloo")
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=size)

group = parallel_state.get_tp_group()
values = torch.arange(6.0).view(2, 3) + 10 * rank
result["same node"] = parallel_state.in_the_same_node_as(group.cpu_group)
result["all_reduce"] = group.all_reduce(values.clone()).tolist()
result["all_gather"] = group.all_gather(values).tolist()
gathered = group.gather(values)
result["gather"] = None if gathered is None else gathered.tolist()
result["object"] = group.broadcast_object({"from": rank})
batch = group.broadcast_tensor_dict({"values": values, "step": 7} if rank == 0 else None)
result["broadcast"] = [batch["values"].tolist(), batch["step"]]
if rank == 0:
    group.send_tensor_dict({"hidden": values, "step": 8}, dst=1)
elif rank == 1:
    batch = group.recv_tensor_dict(src=0)
    result["received"] = [batch["hidden"].tolist(), batch["step"]]
group.barrier()

# Data-parallel engines agree at each step through a group that torch.distributed does not know.
os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # Rank 0 serves that group's store.
engines = utils.stateless_init_torch_distributed_process_group(
    "127.0.0.1", int(os.environ["MASTER_PORT"]) + 1, rank, size, backend="gloo"
)
result["unfinished"] = [ParallelConfig.has_unfinished_dp(engines, rank == busy) for busy in (1, -1)]
result["cache size"] = ParallelConfig.sync_kv_cache_memory_size(engines, 1000 - rank)
dist.barrier()
utils.stateless_destroy_torch_distributed_process_group(engines)

Path(f"result-{rank}.json").write_text(json.dumps(result))
parallel_state.destroy_model_parallel()
parallel_state.destroy_distributed_environment()
