"""Generates text with a model whose layers are split among the ranks."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

model = AutoModelForCausalLM.from_pretrained(MODEL, tp_plan="auto", dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
prompt = tokenizer.apply_chat_template(
    [{"role": "user", "content": "What is the capital of France?"}],
    add_generation_prompt=True,
    return_dict=True,
    return_tensors="pt",
)
output = model.generate(**prompt, max_new_tokens=12, do_sample=False)
tokens = output[0, prompt["input_ids"].shape[1] :].tolist()
result = {"tokens": tokens, "text": tokenizer.decode(tokens)}
Path(f"result-{dist.get_rank()}.json").write_text(json.dumps(result))
dist.destroy_process_group()
