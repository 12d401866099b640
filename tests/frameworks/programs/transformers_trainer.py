"""Trains a small language model, and then trains it again from a checkpoint taken halfway."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed


def train(folder, checkpoint=None):
    set_seed(0)
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (33, 8))]
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=4,
        save_steps=2,
        logging_steps=1,
        learning_rate=0.01,
        per_device_train_batch_size=2,
        report_to="none",
    )
    trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=data, eval_dataset=data)
    trainer.train(resume_from_checkpoint=checkpoint)
    return {
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "evaluation": trainer.evaluate()["eval_loss"],
        "weights": trainer.model.lm_head.weight.tolist(),
    }


result = {"whole": train("whole"), "resumed": train("resumed", "whole/checkpoint-2")}
Path(f"result-{dist.get_rank()}.json").write_text(json.dumps(result))
dist.destroy_process_group()
