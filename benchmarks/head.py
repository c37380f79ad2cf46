"""What pruning alone buys: time a random-weight model of Qwen3-0.6B's shape with a full head and a pruned one.

python benchmarks/head.py
"""

import statistics
import time

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from vocabx_hf.measure.generation import generate
from vocabx_hf.model.hardware import has_fast_bfloat16

SHAPE = {
    "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16,
    "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True,
}  # fmt: skip
N_ROWS = (151_936, 65_536)
N_PROMPT_TOKENS, N_ANSWER_TOKENS, N_REPEATS = 16, 16, 3


def seconds(model, batch_size, n_tokens):
    start = time.perf_counter()
    generate(model, [[1] * N_PROMPT_TOKENS] * batch_size, [0], n_tokens, min_new_tokens=n_tokens)
    return time.perf_counter() - start


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if has_fast_bfloat16() else torch.float32
    models = [
        AutoModelForCausalLM.from_config(Qwen3Config(vocab_size=n, **SHAPE), dtype=dtype).to(device) for n in N_ROWS
    ]
    print(f"| Batch size | Seconds at {N_ROWS[0]:,} rows | Seconds at {N_ROWS[1]:,} rows | Time saved |")
    print("| ---: | ---: | ---: | ---: |")
    for model in models:
        seconds(model, 1, 2)
    for batch_size in (1, 16):
        pairs = [[seconds(model, batch_size, N_ANSWER_TOKENS) for model in models] for _ in range(N_REPEATS)]
        full, pruned = map(statistics.median, zip(*pairs, strict=True))
        saved = sorted(1 - after / before for before, after in pairs)
        spread = f"{statistics.median(saved):.1%} ({saved[0]:.1%} to {saved[-1]:.1%})"
        print(f"| {batch_size} | {full:.2f} | {pruned:.2f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
