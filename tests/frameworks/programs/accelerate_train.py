"""Trains with accumulated gradients, and gathers predictions from batches of uneven size."""

import json
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object, set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
rank = accelerator.process_index
set_seed(0)
data = TensorDataset(torch.randn(37, 8), torch.randn(37, 1))
set_seed(rank)  # The ranks' models differ until they are prepared.
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters(), lr=0.01), DataLoader(data, 4, shuffle=True)
)

losses = []
for x, y in loader:
    with accelerator.accumulate(model):
        loss = nn.functional.mse_loss(model(x), y)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    losses.append(accelerator.reduce(loss.detach(), "mean").item())

accelerator.save_state("checkpoint")
accelerator.wait_for_everyone()
accelerator.load_state("checkpoint")
with torch.no_grad():
    predictions = torch.cat([accelerator.gather_for_metrics(model(x)) for x, _ in loader])
result = {
    "losses": losses,
    "predictions": predictions.tolist(),
    "padded": accelerator.gather(accelerator.pad_across_processes(torch.ones(rank + 1))).tolist(),
    "objects": gather_object([f"from {rank}"]) + broadcast_object_list([{"rank": rank}]),
}
Path(f"result-{rank}.json").write_text(json.dumps(result))
accelerator.end_training()
