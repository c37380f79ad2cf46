"""Run `vocabx compare --preset max` on five domains and three families, and print the tables.

python benchmarks/methods.py CORPORA TOKENIZERS

TOKENIZERS holds the folders qwen3, llama3 and gemma3.
"""

import json
import sys
import tempfile
from pathlib import Path

from common import VOCABX, percent, print_table, splits, stored, timed
from tokenizers import Tokenizer

from vocabx_hf import VocabXTokenizerTrainer
from vocabx_hf.corpus.reading.sources import Source
from vocabx_hf.prices import ModelShape, Prices, head_factor

DOMAINS = ("contracts", "medical", "science", "news", "python_code")
# The head is priced for Qwen3-0.6B, Llama 3.1 8B and Gemma 3 1B.
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
FAMILIES = {
    "qwen3": (151_936, dict(zip(SIZES, (1024, 3072, 28, 16, 8), strict=True), head_dim=128)),
    "llama3": (128_256, dict(zip(SIZES, (4096, 14336, 32, 32, 8), strict=True), head_dim=128)),
    "gemma3": (262_144, dict(zip(SIZES, (1152, 6912, 26, 4, 1), strict=True), head_dim=256)),
}
PRUNED_ROWS = 16_384


def compare(corpora, domain, tokenizer):
    train, test = splits(corpora, domain)
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--data", train, "--eval-data", test, "--preset", "max", "--plot", Path(scratch, "plot.svg"), "--json"]
        methods = json.loads(timed(VOCABX, "compare", "--model", tokenizer, *flags)[0])["methods"]
    return {each["name"]: {key: each[key] for key in ("total", "by_own_encoder", "rows")} for each in methods}


def cost_saved(result, family):
    """Were the text generated, with the head counted."""
    n_rows, config = FAMILIES[family]
    factor = head_factor(Prices(), ModelShape.from_config(config | {"vocab_size": n_rows}), n_rows, result["rows"])
    return 100 - factor * (100 - percent(result["total"]))


def combinations(results):
    for (domain, family), by_name in results.items():
        saved = [percent(result["total"]) for result in by_name.values()]
        costs = [cost_saved(result, family) for result in by_name.values()]
        leads = [f"{figures[0] - max(figures[1:]):+.1f}" for figures in (saved, costs)]
        yield f"`{domain}`, {family}", *(f"{figure:.1f}" for figure in saved), *leads


def pruned_against_plain(corpora, domain, tokenizer):
    """Tokens on the test split. Plain BPE is Pruned BPE with a threshold of 0."""
    train, test = (list(Source(str(path))) for path in splits(corpora, domain))
    counts = {}
    for name, threshold in (("plain", 0), ("pruned", None)):
        options = {"method": "pruned_bpe", "preset": "max", "vocab_size": PRUNED_ROWS, "min_exposure": threshold}
        trainer = VocabXTokenizerTrainer(Tokenizer.from_file(str(tokenizer / "tokenizer.json")), **options)
        trainer.train_from_iterator(train, eval_data=test)
        counts[name] = [trainer.report.tokens["by_own_encoder"], trainer.report.tokens["total"]["after"]]
    return counts


def main(corpora, tokenizers):
    results = {
        (domain, family): stored(
            "methods", f"{domain} {family}", lambda d=domain, f=family: compare(corpora, d, Path(tokenizers, f))
        )
        for family in FAMILIES
        for domain in DOMAINS
    }
    names = results["contracts", "qwen3"]
    print_table(["Corpus, base", *names, "Lead in tokens", "Lead in cost"], combinations(results))

    rows = []
    for domain in DOMAINS:
        counts = stored("pruned", domain, lambda d=domain: pruned_against_plain(corpora, d, Path(tokenizers, "qwen3")))
        shorter = [f"{1 - ours / plain:.2%}" for ours, plain in zip(counts["pruned"], counts["plain"], strict=True)]
        rows.append((f"`{domain}`", *shorter))
    print_table(["Corpus", "Shorter, by merges", "Shorter, by fewest tokens"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
