"""Data-parallel training. Usage: accelerate launch --num_processes 2 multi_process.py MODEL DATA.jsonl OUTPUT_DIR

The first process learns the vocabulary and hands it to the others.
"""

import sys

import torch
from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from vocabx_hf import VocabXCallback

name, data, output = sys.argv[1:]
gpu = torch.cuda.is_available()
config = SFTConfig(
    output,
    num_train_epochs=1,
    learning_rate=3e-4,
    per_device_train_batch_size=4,
    ddp_find_unused_parameters=False,
    bf16=gpu,
    use_cpu=not gpu,
)
trainer = SFTTrainer(
    model=AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
    processing_class=AutoTokenizer.from_pretrained(name),
    train_dataset=load_dataset("json", data_files=data, split="train"),
    args=config,
    callbacks=[VocabXCallback()],  # The added line.
)
trainer.train()
trainer.accelerator.end_training()
