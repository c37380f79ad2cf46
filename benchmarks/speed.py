"""Time and memory of whole `vocabx build` processes beside a word-level BpeTrainer, and the speed of the result.

python benchmarks/speed.py CORPORA DEBIAN_CORPORA TOKENIZER

Run it on an idle machine, after any one build has filled the compile cache.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from common import VOCABX, build, peer, percent, print_table, splits, stored, timed
from tokenizers import Tokenizer

from vocabx_hf.corpus.reading.sources import Source

CORPORA = ("contracts", "medical", "science", "news", "python_code")
SIZES = ("linux_10MB", "linux_100MB", "linux_1GB")
N_PAIRS = 5


def best_of_three(work):
    def once():
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(once() for _ in range(3))


def in_use(folder, texts):
    """Seconds to load the tokenizer, and to encode the texts on one thread."""
    path = str(Path(folder, "tokenizer.json"))
    tokenizer = Tokenizer.from_file(path)
    works = (lambda: Tokenizer.from_file(path), lambda: [len(tokenizer.encode(text)) for text in texts])
    return [round(best_of_three(work), 3) for work in works]


def measure(corpora, name, tokenizer, *flags):
    train, test = splits(corpora, name)
    texts = [row["text"] for row in Source(str(test))]
    pairs = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(1 if name in SIZES[1:] else N_PAIRS):
            result = build(tokenizer, train, "--eval-data", test, "--preset", "max", *flags, folder=folder)
            pairs.append(result | {"tokens": result["tokens"]["total"], "peer": peer("words", tokenizer, train)[1:]})
        use = [in_use(each, texts) for each in (tokenizer, folder)]
    pairs.sort(key=ratio)
    return pairs[len(pairs) // 2] | {"use": use, "ratios": [round(ratio(pair), 2) for pair in pairs]}


def ratio(pair):
    return pair["seconds"] / pair["peer"][0]


def row(corpora, name, tokenizer, *flags):
    result = stored("speed", " ".join((name, *flags)), lambda: measure(corpora, name, tokenizer, *flags))
    (base_load, base_encode), (load, encode), (peer_seconds, peer_gb) = *result["use"], result["peer"]
    ratios = result["ratios"]
    return (
        ", ".join(f"`{part}`" for part in (name, *flags[1:])), f"{percent(result['tokens']):.1f}",
        f"{result['seconds']:.0f} s, {result['gb']:.1f} GB", f"{peer_seconds:.1f} s, {peer_gb:.1f} GB",
        f"{ratio(result):.1f}" + (f" ({min(ratios):.1f} to {max(ratios):.1f})" if len(ratios) > 1 else ""),
        f"{base_encode / encode:.2f}", f"{load / base_load:.2f}",
    )  # fmt: skip


def worst_cases(corpora, tokenizer):
    """Seconds to encode 1 MB and 4 MB, with the base and with the vocabulary of `contracts`."""
    with tempfile.TemporaryDirectory() as folder:
        build(tokenizer, splits(corpora, "contracts")[0], "--preset", "max", folder=folder)
        lines = Path(folder, "vocabx_tokens.tsv").read_text(encoding="utf-8").split("\n")[1:-1]
        longest = max((json.loads(line.split("\t")[0]) for line in lines), key=len)
        units = {"One letter": "a", "Spaces": " ", "Hyphens": "-", "The longest macro, less its end": longest[:-1]}
        return {
            name: [in_use(each, [unit * (n * 10**6 // len(unit))])[1] for each in (tokenizer, folder) for n in (1, 4)]
            for name, unit in units.items()
        }


def main(corpora, debian, tokenizer):
    runs = [(corpora, name, tokenizer) for name in CORPORA]
    runs += [(debian, name, tokenizer) for name in ("manpages_ja", *SIZES)]
    runs.append((debian, "linux_100MB", tokenizer, "--method", "boundless_bpe"))
    header = ["Corpus", "Saved", "Build", "BpeTrainer", "Time ratio", "Encoding speed", "Load time"]
    print_table(header, (row(*run) for run in runs))
    cases = stored("speed", "worst cases", lambda: worst_cases(corpora, tokenizer))
    rows = ((name, *(f"{each:.2f}" for each in seconds)) for name, seconds in cases.items())
    print_table(["Repeated", "Base, 1 MB", "Base, 4 MB", "Ours, 1 MB", "Ours, 4 MB"], rows)
    print("\nvocabx --help:", stored("speed", "help", lambda: round(best_of_three(lambda: timed(VOCABX, "--help")), 2)))


if __name__ == "__main__":
    main(*sys.argv[1:])
