"""Trains a classifier, with metrics that are summed or gathered over the ranks."""

import json
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
        self.metrics = MetricCollection(MulticlassAccuracy(3), MulticlassAUROC(3))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.metrics.update(self.layers(batch[0]), batch[1])
        self.log_dict(self.metrics)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    lightning.seed_everything(0)
    inputs = torch.randn(50, 8)
    loader = DataLoader(TensorDataset(inputs, inputs[:, :3].argmax(1)), batch_size=5)
    model = Classifier()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, loader, loader)
    result = {name: value.item() for name, value in trainer.callback_metrics.items()}
    result["restored"] = trainer.validate(model, loader, ckpt_path="best", verbose=False)
    result["mean of integers"] = trainer.strategy.reduce(
        torch.tensor(trainer.global_rank * 3)
    ).item()
    result["weights"] = model.layers[0].weight.tolist()
    Path(f"result-{trainer.global_rank}.json").write_text(json.dumps(result))
