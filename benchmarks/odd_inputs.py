"""Run `vocabx build` on oddly shaped data, at a quarter of its size and in full, with memory capped at 4 GB.

python benchmarks/odd_inputs.py CORPORA TOKENIZER
"""

import functools
import json
import random
import sys
import tempfile
from pathlib import Path

from common import build, peer, print_table, splits, stored

from vocabx_hf.corpus.reading.sources import Source


def random_rows(n_bytes):
    generator = random.Random(0)
    return [generator.randbytes(1000).decode("latin-1") for _ in range(n_bytes // 1000)]


def cases(prose):
    """Each takes a share of its full size."""
    words = prose.split()
    return {
        "One row of 10 MB": lambda share: [prose[: int(share * 10**7)]],
        "One row of 10 MB, one letter": lambda share: ["a" * int(share * 10**7)],
        "One row of 10 MB, one digit": lambda share: ["7" * int(share * 10**7)],
        "A million tiny rows": lambda share: [f"{words[i]} {i}" for i in range(int(share * 10**6))],
        "One row, a million times": lambda share: [prose[:100]] * int(share * 10**6),
        "Random bytes, 10 MB": lambda share: random_rows(int(share * 10**7)),
    }


def measure(tokenizer, make, share):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in make(share)))
        result = build(tokenizer, path, cap_gb=4)
        # BpeTrainer's time grows with the square of a word's length.
        has_long_words = max(len(word) for text in make(share)[:1] for word in text.split()) > 10**5
        return [result["seconds"], result["gb"], None if has_long_words else peer("words", tokenizer, path)[1]]


def main(corpora, tokenizer):
    prose = "\n".join(row["text"] for row in Source(str(splits(corpora, "contracts")[0])))

    def cell(name, make, share):
        seconds, gb, theirs = stored(
            "odd_inputs", f"{name} {share}", functools.partial(measure, tokenizer, make, share)
        )
        return f"{seconds:.0f} s, {gb:.1f} GB", "not run" if theirs is None else f"{theirs:.0f} s"

    rows = ((name, *cell(name, make, 0.25), *cell(name, make, 1)) for name, make in cases(prose).items())
    print_table(["Data", "A quarter", "BpeTrainer", "In full", "BpeTrainer"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
