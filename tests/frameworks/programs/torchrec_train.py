"""Trains sharded embedding tables, and exchanges pooled embeddings under torch.compile.

usage: torchrec_train.py [BACKEND]
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, comm_ops
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

# Each table is named for the way in which it is sharded.
TABLES = ["table_wise", "column_wise", "data_parallel"]

dist.init_process_group(sys.argv[1] if len(sys.argv) > 1 else "gloo")
rank, size = dist.get_rank(), dist.get_world_size()


def train():
    torch.manual_seed(0)
    configs = [EmbeddingBagConfig(20, 8, name, feature_names=[name]) for name in TABLES]
    tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
    sharders = [EmbeddingBagCollectionSharder(fused_params={"learning_rate": 0.1})]
    planner = EmbeddingShardingPlanner(
        Topology(size, "cpu"),
        constraints={name: ParameterConstraints([name], min_partition=4) for name in TABLES},
    )
    plan = planner.collective_plan(tables, sharders, dist.group.WORLD)
    model = DistributedModelParallel(tables, plan=plan, sharders=sharders)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(rank)
    outputs = []
    for _ in range(3):
        lengths = torch.randint(4, (len(TABLES) * 4,))
        ids = torch.randint(20, (int(lengths.sum()),))
        pooled = model(KeyedJaggedTensor(TABLES, ids, lengths=lengths)).values()
        optimizer.zero_grad()
        pooled.square().sum().backward()
        optimizer.step()
        outputs.append(pooled.tolist())
    return outputs


@torch.compile(backend="aot_eager", fullgraph=True)
def exchange(embeddings):
    """Each rank holds one feature of width 2, and sends one row of it to each rank."""
    return comm_ops.variable_batch_alltoall_pooled(
        embeddings,
        batch_size_per_rank_per_feature=[[1]] * size,
        batch_size_per_feature_pre_a2a=[1] * size,
        emb_dim_per_rank_per_feature=[[2]] * size,
        group=dist.group.WORLD,
    ).wait()


result = {"exchanged": exchange(torch.arange(2.0 * size) + 10 * rank).tolist(), "pooled": train()}
Path(f"result-{rank}.json").write_text(json.dumps(result))
dist.destroy_process_group()
