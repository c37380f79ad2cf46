"""The tokens that each method saves, by `vocabx compare --preset max`, on five corpora and three bases."""

import json
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks import programs
from benchmarks.experiment import Experiment, Job
from benchmarks.experiments.compression import percent_saved
from benchmarks.tables import NOT_MEASURED, Table, stored

CORPORA = ("contracts", "medical", "science", "news", "python_code")
BASES = ("qwen3", "llama3", "gemma3")


def measure(corpus, base, folders):
    data = ["--data", folders.corpus(corpus, "train"), "--eval-data", folders.corpus(corpus, "test")]
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--model", folders.tokenizer(base), "--preset", "max", "--plot", Path(scratch, "plot.svg"), "--json"]
        finished = programs.run_program(programs.VOCABX, "compare", *data, *flags)
    return {method["name"]: method["total"] for method in json.loads(finished.output)["methods"]}


def methods_table(results):
    """A row for each base, with the means over its corpora."""
    methods = list(dict.fromkeys(method for result in results.values() for method in result.values))
    table = Table(["Base", "Corpora", *methods, "Lead"])
    for base in BASES:
        if found := stored(results, [f"{corpus}-{base}" for corpus in CORPORA]):
            by_corpus = [{name: percent_saved(tokens) for name, tokens in result.values.items()} for result in found]
            leads = [_lead(saved) for saved in by_corpus]
            cells = [_mean_cell(by_corpus, method) for method in methods]
            table.add(found, f"`{base}`", len(found), *cells, f"{min(leads):+.1f} to {max(leads):+.1f}")
    return table


def _lead(saved):
    return saved["vocabx"] - max(percent for method, percent in saved.items() if method != "vocabx")


def _mean_cell(by_corpus, method):
    if any(method not in saved for saved in by_corpus):
        return NOT_MEASURED
    return f"{fmean(saved[method] for saved in by_corpus):.1f}"


EXPERIMENT = Experiment(
    name="methods",
    purpose=__doc__,
    jobs=[Job(f"{corpus}-{base}", partial(measure, corpus, base)) for base in BASES for corpus in CORPORA],
    tables={"methods": methods_table},
)
