"""Run `vocabx build --preset max` with Qwen3's tokenizer on each corpus, beside `tokenizers`' BpeTrainer.

python benchmarks/compression.py CORPORA DEBIAN_CORPORA TOKENIZER
"""

import sys

from common import build, peer, percent, print_table, splits, stored

from vocabx_hf.prices import Prices, cost

CORPORA = ("contracts", "medical", "science", "news", "python_code", "verdicts", "essays_pt")
MANUALS = (
    *(f"reference_{language}" for language in ("de", "ja", "zh")),
    *(f"manpages_{language}" for language in ("de", "de_masked", "ja", "ru", "zh")),
)


def fields_of(corpora, name, tokenizer):
    train, test = splits(corpora, name)
    flags = ["--eval-data", test, "--preset", "max"]
    return stored("compression", f"{name} max", lambda: build(tokenizer, train, *flags)["tokens"]["fields"])


def saved(fields, prices):
    return percent({side: cost({f: pair[side] for f, pair in fields.items()}, prices) for side in ("before", "after")})


def against_cross_word_bpe(corpora, name, tokenizer):
    ours = saved(fields_of(corpora, name, tokenizer), Prices())
    theirs = stored("compression", f"{name} peer", lambda: float(peer("across", tokenizer, *splits(corpora, name))[0]))
    return f"`{name}`", f"{100 * theirs:.1f}", f"{ours:.1f}"


def main(corpora, debian, tokenizer):
    runs = [*((corpora, name) for name in CORPORA), *((debian, name) for name in MANUALS)]
    print_table(["Corpus", "Cross-word BPE", "Ours"], (against_cross_word_bpe(*run, tokenizer) for run in runs))


if __name__ == "__main__":
    main(*sys.argv[1:])
