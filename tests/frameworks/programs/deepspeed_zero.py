"""Trains with one stage of ZeRO, and saves and loads a checkpoint halfway."""

import argparse
import json
from pathlib import Path

import deepspeed
import torch
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--stage", type=int, required=True)
parser.add_argument("--local_rank", type=int)
stage = parser.parse_args().stage

deepspeed.init_distributed()
rank = deepspeed.comm.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 33), nn.Tanh(), nn.Linear(33, 33), nn.Tanh(), nn.Linear(33, 1))
zero = {"stage": stage, "reduce_bucket_size": 500, "stage3_param_persistence_threshold": 0}
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=0.01),
    config={
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1.0,
        "zero_optimization": zero,
    },
)

torch.manual_seed(rank)
losses = []
for step in range(8):
    x = torch.randn(4, 8)
    loss = nn.functional.mse_loss(engine(x), x.sum(1, keepdim=True))
    engine.backward(loss)
    engine.step()
    losses.append(loss.item())
    if step == 3:
        engine.save_checkpoint("checkpoint")
        engine.load_checkpoint("checkpoint")

with deepspeed.zero.GatheredParameters(list(model.parameters())):
    result = {"losses": losses, "weights": model[0].weight.tolist()}
Path(f"result-{rank}.json").write_text(json.dumps(result))
deepspeed.comm.destroy_process_group()
