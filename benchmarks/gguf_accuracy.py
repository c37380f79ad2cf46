"""Score a trained model in stock llama-server, beside its score in transformers.

    python benchmarks/gguf_accuracy.py CORPORA MODELS

The arguments are those of accuracy.py. llama-server must be on PATH, or named in LLAMA_SERVER.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import tasks
from common import HERE, VOCABX, print_table, timed
from runs import Run

sys.path.append(str(HERE.parent / "tests"))

N_SLOTS = 16
RUN = Run(
    "smollm2",
    "intents",
    1600,
    1,
    3e-4,
)


@contextmanager
def serving(folder, dtype, *flags):
    """A llama-server that has the folder's export, under the folder's name."""
    from servers import llama_server

    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.gguf")
        timed(VOCABX, "export", folder, "--format", "gguf", "--dtype", dtype, "-o", file, *flags)
        with llama_server(file, "--alias", folder, "--parallel", N_SLOTS, "--ctx-size", N_SLOTS * 1024) as server:
            yield server


def exact_match(run):
    corpora, models = sys.argv[1:]
    examples = tasks.examples(corpora, run.task, "test")
    with serving(run.trained(corpora, models), "f16") as server, ThreadPoolExecutor(N_SLOTS) as pool:

        def is_right(example):
            reply = server.ask(
                "/v1/chat/completions", messages=example["prompt"], temperature=0, max_tokens=400, timeout=600
            )
            return reply["choices"][0]["message"]["content"].strip() == example["completion"][0]["content"]

        return round(sum(pool.map(is_right, examples)) / len(examples), 4)


if __name__ == "__main__":
    RUN.finish(*sys.argv[1:], "test")
    scores = RUN.result("test")["scores"]["exact match"], 100 * exact_match(RUN)
    print_table(["Measure", "transformers", "llama.cpp, F16"], [("Exact match", *map("{:.1f}".format, scores))])
