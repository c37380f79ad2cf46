"""Time a default `vocabx build` in turn with an earlier release's.

    python benchmarks/build_time.py CORPORA TOKENIZER EARLIER

EARLIER is that release's `src` folder, as `git archive 58beda0 src | tar x` writes it. That one needs `chardet`.
"""

import sys
import tempfile
from functools import partial

from common import HERE, VOCABX, print_table, splits, stored, timed

CORPORA = ("intents", "stress_causes", "replies", "tool_calls", "contracts")
N_PAIRS = 3


def seconds(source, tokenizer, data):
    with tempfile.TemporaryDirectory() as folder:
        command = [VOCABX, "build", "--model", tokenizer, "--data", data, "-o", folder]
        return timed("env", f"PYTHONPATH={source}", *command)[1]


def measure(corpora, name, tokenizer, sources):
    """Each pair of seconds, in the order of their ratio."""
    pairs = [[seconds(source, tokenizer, splits(corpora, name)[0]) for source in sources] for _ in range(N_PAIRS)]
    return sorted(pairs, key=lambda pair: pair[1] / pair[0])


def rows(corpora, tokenizer, sources):
    for name in CORPORA:
        pairs = stored("build_time", name, partial(measure, corpora, name, tokenizer, sources))
        ratios, middle = [f"{now / before:.2f}" for before, now in pairs], N_PAIRS // 2
        yield (
            f"`{name}`",
            *(f"{each:.0f} s" for each in pairs[middle]),
            f"{ratios[middle]} ({ratios[0]} to {ratios[-1]})",
        )


if __name__ == "__main__":
    corpora, tokenizer, earlier = sys.argv[1:]
    sources = earlier, HERE.parent / "src"
    for source in sources:  # It fills the compile cache.
        seconds(source, tokenizer, splits(corpora, CORPORA[0])[0])
    print_table(["Corpus", "Earlier", "Now", "Ratio"], rows(corpora, tokenizer, sources))
