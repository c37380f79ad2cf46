"""The answer tokens that the default vocabulary saves on each corpus, learnt from part or all of it."""

from functools import partial

from benchmarks.experiment import Experiment, Job
from benchmarks.splits import read_rows
from benchmarks.tables import NOT_MEASURED, Table, stored

CORPORA = (
    "contracts",
    "essays_pt",
    "intents",
    "many_tools",
    "math",
    "medical",
    "news",
    "news_open",
    "python_code",
    "replies",
    "science",
    "sql",
    "stress_causes",
    "tool_calls",
    "verdicts",
    "word_problems",
)
# The small sizes show that little data does not make answers longer.
SIZES = {"First 100": 100, "First 1,000": 1000, "All": None}


def job_name(corpus, n_examples):
    return f"{corpus}-{n_examples or 'all'}"


def measure(corpus, n_examples, folders):
    from vocabx_hf import VocabXTokenizerTrainer

    examples = read_rows(folders.corpus(corpus, "train"))[:n_examples]
    trainer = VocabXTokenizerTrainer(str(folders.tokenizer("qwen3")))
    trainer.train_from_iterator(examples, eval_data=read_rows(folders.corpus(corpus, "test")))
    fields = trainer.report.tokens["fields"]
    tokens = fields.get("assistant") or fields["text"]
    return {"before": tokens["before"], "after": tokens["after"]}


def percent_saved(tokens):
    return 100 * (1 - tokens["after"] / tokens["before"])


def compression_table(results):
    table = Table(["Corpus", *SIZES])
    for corpus in CORPORA:
        names = [job_name(corpus, n_examples) for n_examples in SIZES.values()]
        cells = [f"{percent_saved(results[name].values):.1f}" if name in results else NOT_MEASURED for name in names]
        table.add(stored(results, names), f"`{corpus}`", *cells)
    return table


EXPERIMENT = Experiment(
    name="compression",
    purpose=__doc__,
    jobs=[Job(job_name(corpus, n), partial(measure, corpus, n)) for corpus in CORPORA for n in SIZES.values()],
    tables={"compression": compression_table},
)
