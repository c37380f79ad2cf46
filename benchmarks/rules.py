"""Train with one admission rule off at a time, and compare with the defaults on held-out training examples.

    python benchmarks/rules.py [CORPORA MODELS [PATTERN ...]]    run what is missing, then print the table

A rule that leaves a task's vocabulary as it is gets no run there.
"""

import sys
from dataclasses import replace

from common import print_table
from runs import Run, chosen, comparison, saving

from vocabx_hf import VocabXTokenizerTrainer
from vocabx_hf.vocabulary.methods.vocabx.policy import RULES

RUNS = [
    Run("pythia", "replies", 2400, 2, 3e-5),
    Run("pythia", "stress_causes", 2400, 1, 3e-5),
    Run("pythia", "intents", 1600, 3, 3e-5),
]


def without(run, rule):
    return replace(run, options=(("disabled_rules", (rule.name,)),))


def tokens(run, corpora):
    trainer = VocabXTokenizerTrainer(run.base_tokenizer(), **dict(run.options))
    return set(trainer.train_from_iterator(run.training_examples(corpora)).get_vocab())


def finish(run, corpora, models):
    usual = tokens(run, corpora)
    run.finish(corpora, models, "tuning")
    for rule in RULES:
        if tokens(without(run, rule), corpora) != usual:
            without(run, rule).finish(corpora, models, "tuning")


def rows():
    for rule in RULES:
        for run in RUNS:
            pair = run.result("tuning"), without(run, rule).result("tuning")
            for cells in comparison([pair] if all(pair) else []):
                yield (
                    f"`{rule.name}`",
                    f"`{run.task}`",
                    *cells[:4],
                    " and ".join(f"{saving(each):.1%}" for each in pair),
                )


if __name__ == "__main__":
    for run in filter(chosen, RUNS):
        finish(run, *sys.argv[1:3])
    print_table(["Rule", "Task", "Measure", "With", "Without", "Difference, 95% interval", "Fewer tokens"], rows())
