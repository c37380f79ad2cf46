"""Check that the default vocabulary lengthens no corpus's answers, however little of it there is to learn from.

python benchmarks/no_loss.py CORPORA TOKENIZER
"""

import sys
from functools import partial
from itertools import islice
from pathlib import Path

from common import percent, print_table, splits, stored

from vocabx_hf import VocabXTokenizerTrainer
from vocabx_hf.corpus.reading.sources import Source

SIZES = {"First 100": 100, "First 1,000": 1000, "All": None}


def measure(corpora, name, tokenizer, n_examples):
    train, test = (Source(str(path)) for path in splits(corpora, name))
    trainer = VocabXTokenizerTrainer(tokenizer)
    trainer.train_from_iterator(islice(train, n_examples), eval_data=test)
    fields = trainer.report.tokens["fields"]
    return {
        **(fields.get("assistant") or fields["text"]),
        "size": trainer.report.rows["after"],
        "examples": trainer.report.data["rows"],
    }


def row(corpora, name, tokenizer):
    found = []
    for n in SIZES.values():
        is_all = found and found[-1]["examples"] not in SIZES.values()
        found.append(
            found[-1] if is_all else stored("no_loss", f"{name} {n}", partial(measure, corpora, name, tokenizer, n))
        )
    return f"`{name}`", *(f"{percent(each):.1f}" for each in found), f"{found[-1]['size']:,}"


if __name__ == "__main__":
    corpora, tokenizer = sys.argv[1:]
    names = sorted(path.parent.name for path in Path(corpora).glob("*/test.jsonl.gz"))
    print_table(["Corpus", *SIZES, "Vocabulary, from all"], (row(corpora, name, tokenizer) for name in names))
