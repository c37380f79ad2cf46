"""What a smaller head and shorter answers each buy: time a random-weight model of Qwen3's shape. Nothing is downloaded.

    python benchmarks/head.py

On a GPU the shape is Qwen3-4B's, and on a CPU Qwen3-0.6B's.
"""

import statistics
import time

import torch
from common import print_table
from transformers import AutoModelForCausalLM, Qwen3Config

from vocabx_hf.measure.generation import generate
from vocabx_hf.model.hardware import has_fast_bfloat16

GPU = torch.cuda.is_available()
QWEN3_06B = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16}
QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32}
SHAPE = (QWEN3_4B if GPU else QWEN3_06B) | {"num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
N_ROWS = (151_936, 65_536)
BATCH_SIZES, N_PROMPT_TOKENS, N_ANSWER_TOKENS = ((1, 16, 128), 128, 64) if GPU else ((1, 16), 16, 16)
N_REPEATS = 3


def seconds(model, batch_size, n_tokens):
    start = time.perf_counter()
    generate(model, [[1] * N_PROMPT_TOKENS] * batch_size, [0], n_tokens, min_new_tokens=n_tokens)
    return time.perf_counter() - start


def time_saved(before, after):
    saved = sorted(1 - ours / theirs for theirs, ours in zip(before, after, strict=True))
    return f"{statistics.median(saved):.1%} ({saved[0]:.1%} to {saved[-1]:.1%})"


def rows():
    dtype = torch.bfloat16 if has_fast_bfloat16() else torch.float32
    with torch.device("cuda" if GPU else "cpu"):
        full, pruned = (
            AutoModelForCausalLM.from_config(Qwen3Config(vocab_size=n, **SHAPE), dtype=dtype) for n in N_ROWS
        )
    settings = ((full, N_ANSWER_TOKENS), (pruned, N_ANSWER_TOKENS), (pruned, N_ANSWER_TOKENS // 2))
    for batch_size in BATCH_SIZES:
        for model in (full, pruned):  # To warm up.
            seconds(model, batch_size, 2)
        repeats = [[seconds(model, batch_size, n_tokens) for model, n_tokens in settings] for _ in range(N_REPEATS)]
        base, smaller, shorter = zip(*repeats, strict=True)
        yield batch_size, f"{statistics.median(base):.2f}", time_saved(base, smaller), time_saved(base, shorter)


if __name__ == "__main__":
    header = [f"Seconds at {N_ROWS[0]:,} rows", f"Time saved at {N_ROWS[1]:,} rows", "With answers half as long too"]
    print_table(["Batch size", *header], rows())
