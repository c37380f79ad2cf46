"""Train the control and ours with the same stock TRL script, data and seeds, and compare their answers.

    python benchmarks/quality.py CORPORA [--only PATTERN ...]    run what is missing, then print the table

CORPORA holds a folder for each corpus, with train.jsonl.gz and test.jsonl.gz. Each finished run is stored in
results/quality/, so an interrupted benchmark resumes, and settings that share a control train it once.
"""

import argparse
import json
import tempfile
import time
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path

import numpy as np

from vocabx_hf.corpus.sources import Source

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RESULTS = Path(__file__).parent / "results" / "quality"


@dataclass(frozen=True)
class Run:
    corpus: str
    n_rows: int
    seed: int = 0
    lora: bool = False
    vocab_size: int | None = None
    method: str = "vocabx"

    @property
    def name(self):
        parts = (self.corpus, self.n_rows, self.lora and "lora", self.vocab_size, self.method, f"seed{self.seed}")
        return "-".join(str(part) for part in parts if part)

    @property
    def control(self):
        return replace(self, method="none", vocab_size=None)

    def result(self):
        path = RESULTS / f"{self.name}.json"
        return json.loads(path.read_text()) if path.exists() else None


SETTINGS = {
    "intents, 1,600 rows": [Run("intents", 1600, seed) for seed in range(3)],
    "intents, 300 rows": [Run("intents", 300)],
    "intents, 1,600 rows, LoRA": [Run("intents", 1600, lora=True)],
    "intents, 1,600 rows, 21,000 rows of vocabulary": [Run("intents", 1600, vocab_size=21_000)],
}


def train(run, corpora, folder):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    from vocabx_hf import VocabXCallback

    chats = [row["messages"] for row in Source(str(corpora / run.corpus / "train.jsonl.gz"))][: run.n_rows]
    gpu = torch.cuda.is_available()
    callback = VocabXCallback(method=run.method, vocab_size=run.vocab_size)
    SFTTrainer(
        model=MODEL,
        train_dataset=Dataset.from_list([{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats]),
        args=SFTConfig(
            folder,
            num_train_epochs=1,
            learning_rate=3e-4,
            per_device_train_batch_size=8,
            seed=run.seed,
            bf16=gpu,
            use_cpu=not gpu,
            gradient_checkpointing=False,
            save_strategy="no",
        ),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if run.lora else None,
        callbacks=[callback],
    ).train()
    return callback.report


def evaluate(run, corpora, folder, report):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from vocabx_hf.measure.generation import answer_rows
    from vocabx_hf.measure.scoring import is_exact, score

    rows = list(Source(str(corpora / run.corpus / "test.jsonl.gz")))
    model = AutoModelForCausalLM.from_pretrained(folder).to("cuda" if torch.cuda.is_available() else "cpu")
    answers = answer_rows(model, AutoTokenizer.from_pretrained(folder), rows)
    return {
        **score(answers, ()),
        "generated_tokens": sum(len(answer.ids) for answer in answers),
        "exact_by_row": "".join(str(int(is_exact(answer))) for answer in answers),
        "rows": report.rows,
        "device": str(model.device),
        "versions": {name: version(name) for name in ("vocabx-hf", "torch", "transformers", "trl")},
    }


def table():
    """The interval is a paired bootstrap over test rows, of the difference averaged over seeds."""
    yield "| Setting | Seeds | Control | Ours | Difference, 95% interval | Valid JSON | Fewer generated tokens |"
    yield "| --- | ---: | ---: | ---: | ---: | ---: | ---: |"
    for name, runs in SETTINGS.items():
        pairs = [(run.control.result(), run.result()) for run in runs if run.result() and run.control.result()]
        if not pairs:
            continue
        exact = np.array([[list(map(int, result["exact_by_row"])) for result in pair] for pair in pairs])
        control, ours = 100 * exact.mean(axis=0)
        resampled = np.random.default_rng(0).choice(ours - control, (10_000, len(ours))).mean(axis=1)
        low, high = np.percentile(resampled, (2.5, 97.5))
        before, after = np.sum([[result["generated_tokens"] for result in pair] for pair in pairs], axis=0)
        valid = np.mean([result["valid_json"] for _, result in pairs])
        yield (
            f"| {name} | {len(pairs)} | {control.mean():.1f} | {ours.mean():.1f} | {(ours - control).mean():+.1f} "
            f"({low:+.1f} to {high:+.1f}) | {valid:.1%} | {1 - after / before:.1%} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("--only", nargs="*", default=["*"], help="Patterns of run names; none prints the table.")
    parser.add_argument("--keep", type=Path, help="A folder to keep the trained models in, by name.")
    arguments = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    runs = [each for runs in SETTINGS.values() for run in runs for each in (run, run.control)]
    for run in (run for pattern in arguments.only for run in runs if fnmatch(run.name, pattern)):
        if not run.result():
            with tempfile.TemporaryDirectory() as scratch:
                folder = str(Path(arguments.keep or scratch, run.name))
                start = time.monotonic()
                result = evaluate(run, arguments.corpora, folder, train(run, arguments.corpora, folder))
            result["seconds"] = round(time.monotonic() - start)
            (RESULTS / f"{run.name}.json").write_text(json.dumps(result, indent=2) + "\n")
    print(*table(), sep="\n")


if __name__ == "__main__":
    main()
