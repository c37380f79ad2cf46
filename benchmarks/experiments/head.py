"""What a smaller head and shorter answers each save, on a model of Qwen3's shape with random weights."""

import time
from functools import partial
from statistics import median
from typing import NamedTuple

from benchmarks import models
from benchmarks.experiment import Experiment, Job
from benchmarks.tables import Table

QWEN3 = {"num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
QWEN3_06B = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16}
QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32}
# Qwen3's own vocabulary, and the default size of a new one.
FULL_SIZE = 151_936
PRUNED_SIZE = 65_536
# The fewest that give a median and a range.
N_REPEATS = 3


class Workload(NamedTuple):
    title: str
    shape: dict
    batch_sizes: tuple[int, ...]
    n_prompt_tokens: int
    n_answer_tokens: int


WORKLOADS = {
    "cpu": Workload("Qwen3-0.6B on a CPU", QWEN3_06B, (1, 16), 16, 16),
    "cuda": Workload("Qwen3-4B on a GPU", QWEN3_4B, (1, 16, 128), 128, 64),
}


def seconds_to_answer(workload, batch_size, model, n_tokens):
    import torch

    prompts = torch.ones(batch_size, workload.n_prompt_tokens, dtype=torch.long, device=model.device)
    start = time.perf_counter()
    written = model.generate(prompts, do_sample=False, min_new_tokens=n_tokens, max_new_tokens=n_tokens)
    written.tolist()  # It waits for a GPU to finish.
    return time.perf_counter() - start


def forecast(workload, batch_size):
    """What `vocabx analyze` expects of each variant, on the GPU at hand. None on a CPU, or on a card that it lacks."""
    import torch

    from vocabx_hf.prices import ModelShape
    from vocabx_hf.report.forecast import GPUS, Roofline

    card = torch.cuda.get_device_name().split() if torch.cuda.is_available() else []
    words = {part for word in card for part in word.split("-")}
    gpu = next((gpu for gpu in GPUS.values() if words.issuperset(gpu.name.split())), None)
    if gpu is None:
        return None
    shape = ModelShape.from_config({"vocab_size": FULL_SIZE, **QWEN3, **workload.shape})

    def seconds(vocab_size, n_tokens):
        return Roofline(shape, gpu, vocab_size).seconds(workload.n_prompt_tokens, n_tokens, batch_size)

    return {
        "full": seconds(FULL_SIZE, workload.n_answer_tokens),
        "pruned": seconds(PRUNED_SIZE, workload.n_answer_tokens),
        "shorter": seconds(PRUNED_SIZE, workload.n_answer_tokens // 2),
    }


def measure(folders):
    import torch
    from transformers import AutoModelForCausalLM, Qwen3Config

    workload = WORKLOADS[models.device()]

    def random_model(vocab_size):
        config = Qwen3Config(vocab_size=vocab_size, **QWEN3 | workload.shape)
        with torch.device(models.device()):
            return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, models.fastest_dtype())).eval()

    full = random_model(FULL_SIZE)
    pruned = random_model(PRUNED_SIZE)
    repeats = {}
    for batch_size in workload.batch_sizes:
        seconds = partial(seconds_to_answer, workload, batch_size)
        for model in (full, pruned):  # To warm up.
            seconds(model, 2)
        repeats[str(batch_size)] = [
            {
                "full": seconds(full, workload.n_answer_tokens),
                "pruned": seconds(pruned, workload.n_answer_tokens),
                "shorter": seconds(pruned, workload.n_answer_tokens // 2),
            }
            for _ in range(N_REPEATS)
        ]
    forecasts = {str(batch_size): forecast(workload, batch_size) for batch_size in workload.batch_sizes}
    return {"title": workload.title, "repeats": repeats, "forecasts": forecasts}


def _time_saved(repeats, variant):
    saved = [1 - seconds[variant] / seconds["full"] for seconds in repeats]
    return f"{median(saved):.1%} ({min(saved):.1%} to {max(saved):.1%})"


def head_table(results):
    header = [f"Seconds at {FULL_SIZE:,} rows", f"Time saved at {PRUNED_SIZE:,} rows", "With answers half as long too"]
    table = Table(["Shape", "Batch", *header])
    for result in results.values():
        for batch_size, repeats in result.values["repeats"].items():
            full = median(seconds["full"] for seconds in repeats)
            savings = [_time_saved(repeats, variant) for variant in ("pruned", "shorter")]
            table.add([result], result.values["title"], batch_size, f"{full:.2f}", *savings)
            if seconds := result.values["forecasts"][batch_size]:
                savings = [f"{1 - seconds[variant] / seconds['full']:.1%}" for variant in ("pruned", "shorter")]
                table.add([result], "The forecast, for a server", batch_size, f"{seconds['full']:.2f}", *savings)
    return table


EXPERIMENT = Experiment(name="head", purpose=__doc__, jobs=[Job("qwen3", measure)], tables={"head": head_table})
