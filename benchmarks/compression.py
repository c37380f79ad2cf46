"""Run `vocabx build` on each corpus, beside a word-level BpeTrainer, and print a table.

python benchmarks/compression.py CORPORA TOKENIZER [NAME:PRESET ...]

CORPORA holds a folder for each corpus, with train.jsonl.gz and test.jsonl.gz. Each time is that of a whole process.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from vocabx_hf.prices import Prices, cost
from vocabx_hf.report import saving

RUNS = [
    *(f"{name}:max" for name in ("contracts", "medical", "science", "news", "python_code", "verdicts", "essays_pt")),
    *(f"{name}:safe" for name in ("intents", "essays_pt", "tool_calls", "verdicts")),
]
PEER = """
import gzip, json, sys
from tokenizers import Tokenizer, trainers
rows = map(json.loads, gzip.open(sys.argv[2], "rt", encoding="utf-8"))
texts = (row.get("text") or json.dumps(row, ensure_ascii=False) for row in rows)
Tokenizer.from_file(sys.argv[1]).train_from_iterator(texts, trainers.BpeTrainer(vocab_size=65536, show_progress=False))
"""


def timed(*command):
    """(standard output, seconds, peak memory in GB)."""
    start = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed")
    return output, time.monotonic() - start, usage.ru_maxrss / 1e6


def main(corpora, tokenizer, *runs):
    print("| Corpus | Preset | Tokens saved | Answer tokens saved | Cost saved | Seconds | BpeTrainer's | Peak GB |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    for name, preset in (run.split(":") for run in runs or RUNS):
        train, test = (Path(corpora, name, f"{split}.jsonl.gz") for split in ("train", "test"))
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--model", tokenizer, "--data", train, "--eval-data", test, "--preset", preset, "-o", folder]
            output, seconds, peak = timed(Path(sys.executable).with_name("vocabx"), "build", *flags, "--json")
        _, peer_seconds, _ = timed(sys.executable, "-c", PEER, Path(tokenizer, "tokenizer.json"), train)
        tokens = json.loads(output)["tokens"]
        fields = tokens["fields"]
        costs = {side: cost({f: pair[side] for f, pair in fields.items()}, Prices()) for side in ("before", "after")}
        answers = f"{saving(fields['assistant']):.1%}" if "assistant" in fields else ""
        print(
            f"| `{name}` | {preset} | {saving(tokens['total']):.1%} | {answers} | {saving(costs):.1%} | "
            f"{seconds:.0f} | {peer_seconds:.1f} | {peak:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
