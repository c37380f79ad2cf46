"""One admission rule off at a time, against the defaults, on held-out training examples."""

from dataclasses import replace
from functools import partial

from benchmarks import training
from benchmarks.comparison import Comparison
from benchmarks.experiment import Experiment, Job
from benchmarks.figures import SCORE_HEADER, Figures
from benchmarks.runs import Run
from benchmarks.tables import Table, stored

GRADER = Run("pythia", "stress_causes", 2400, 1, 3e-5)
INTENTS = Run("pythia", "intents", 1600, 3, 3e-5)
# Each rule is tried where it changes the vocabulary.
ROWS = [
    ("copied_values", INTENTS),
    ("word_edges", GRADER),
    ("varying_prompts", GRADER),
    ("varying_prompts", INTENTS),
]


def without(rule, run):
    return replace(run, options={"disabled_rules": (rule,)})


def measure(rule, run, folders):
    """The model with every rule takes the control's place."""
    scoring = Comparison(run, "tuning")
    examples = scoring.examples(folders)

    def summary(variant):
        answers = scoring.answers(training.trained(variant, folders), examples)
        return scoring.summary(folders, examples, answers)

    return {"control": summary(run), "adapted": summary(without(rule, run))}


def rules_table(results):
    table = Table(["Rule", "Model, task, examples × epochs", *SCORE_HEADER, "chrF", "Tokens"])
    for rule, run in ROWS:
        if found := stored(results, [without(rule, run).name]):
            figures = Figures(found)
            cells = [*figures.score_cells(), figures.pair_cell("chrF"), figures.pair_cell("tokens")]
            table.add(found, f"`{rule}`", run.title, *cells)
    return table


EXPERIMENT = Experiment(
    name="rules",
    purpose=__doc__,
    jobs=[Job(without(rule, run).name, partial(measure, rule, run)) for rule, run in ROWS],
    tables={"rules": rules_table},
)
