"""What training on other splits costs: the same fine-tune without them, in accuracy, saving and time.

    python benchmarks/other_splits.py [CORPORA MODELS [PATTERN ...]]    run what is missing, then print the table

The arguments are those of accuracy.py.
"""

import sys
from dataclasses import asdict
from unittest import mock

from common import print_table
from runs import Run, chosen, comparison, finish_chosen, saving
from runtimes import OWN_IDS, RUNS, finish


class WithoutOtherSplits(Run):
    """No prompt is stripped, no macro is cut, and there are no tails. The loops stay."""

    @property
    def name(self):
        return super().name.replace("vocabx", "vocabx-own_split")

    def train(self, examples, folder):
        from vocabx_hf.training.splits import batches, sequences
        from vocabx_hf.vocabulary.methods.vocabx import selection

        with (
            mock.patch.object(batches, "STRIPPED_BATCHES", 0),
            mock.patch.object(sequences, "CUT_EXAMPLES", 0),
            mock.patch.object(sequences, "SHORTENED_MACROS", 0),
            mock.patch.object(selection, "opening_tails", return_value=[]),
        ):
            super().train(examples, folder)


PAIRS = [(WithoutOtherSplits(**asdict(run)), run) for run in RUNS]


def rows():
    for without, run in PAIRS:
        pair = without.result("test"), run.result("test", [OWN_IDS])
        for measure, *scores, _, _, _ in comparison([pair]) if all(pair) else ():
            savings = " and ".join(f"{saving(each):.1%}" for each in pair)
            seconds = " and ".join(f"{each['training_seconds']:,}" for each in pair)
            yield f"`{run.task}`", measure, *scores, savings, seconds


if __name__ == "__main__":
    finish_chosen([(without, "test") for without, _ in PAIRS])
    for run in filter(chosen, RUNS):
        finish(run, OWN_IDS, *sys.argv[1:3])
    header = ["Task", "Measure", "Without", "With", "Difference, 95% interval", "Fewer tokens", "Seconds to train"]
    print_table(header, rows())
