"""The memory that the teacher's loss takes on 8,192 labels and a head of 65,536 rows, beside plain cross-entropy's.

    python benchmarks/teacher_memory.py TOKENIZER

TOKENIZER has more tokens than that, as Qwen3's does. The model is random, with one layer. It needs Linux.
"""

import random
import re
import sys
import tempfile
from pathlib import Path

import torch
from common import print_table
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config
from trl import SFTConfig, SFTTrainer

from vocabx_hf import VocabXCallback

N_ROWS, N_EXAMPLES, N_LABELS_EACH = 65_536, 32, 256
SHAPE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}


def resident_gb(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def peak_gb(loss):
    """What a forward and a backward pass add to the process."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident_gb("VmRSS")
    loss().backward()
    return f"{resident_gb('VmHWM') - before:.2f}"


def taught_trainer(tokenizer, folder):
    generator = random.Random(0)
    words = re.findall("[a-z]+", (Path(__file__).parents[1] / "README.md").read_text())
    texts = [" ".join(generator.choices(words, k=3 * N_LABELS_EACH)) for _ in range(N_EXAMPLES)]
    model = AutoModelForCausalLM.from_config(Qwen3Config(vocab_size=len(tokenizer), num_key_value_heads=2, **SHAPE))
    args = SFTConfig(folder, max_steps=1, max_length=N_LABELS_EACH + 1, use_cpu=True, bf16=False, save_strategy="no")
    data, callback = Dataset.from_dict({"text": texts}), VocabXCallback(teacher=model, vocab_size=N_ROWS)
    trainer = SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer, callbacks=[callback])
    trainer.train()
    return trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trainer = taught_trainer(AutoTokenizer.from_pretrained(sys.argv[1]), folder)
    model, batch = trainer.model.train(), trainer.data_collator(list(trainer.train_dataset))
    labels = batch["labels"][:, 1:]
    losses = {
        "The teacher's, with its forward pass": lambda: trainer.compute_loss(model, batch),
        "Cross-entropy on all the logits": lambda: torch.nn.functional.cross_entropy(
            model(batch["input_ids"]).logits[:, :-1].flatten(0, 1), labels.flatten()
        ),
    }
    sizes = f"{int((labels >= 0).sum()):,}", f"{model.config.vocab_size:,}"
    print_table(["Loss", "Labels", "Rows", "GB"], ((name, *sizes, peak_gb(loss)) for name, loss in losses.items()))
