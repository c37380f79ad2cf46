"""A full fine-tune. Usage: python full_finetune.py MODEL DATA.jsonl OUTPUT_DIR"""

import sys

import torch
from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

from vocabx_hf import VocabXCallback

model, data, output = sys.argv[1:]
gpu = torch.cuda.is_available()

trainer = SFTTrainer(
    model=model,
    train_dataset=load_dataset("json", data_files=data, split="train"),
    args=SFTConfig(output, num_train_epochs=1, learning_rate=3e-4, bf16=gpu, use_cpu=not gpu),
    callbacks=[VocabXCallback()],  # The added line.
)
trainer.train()
