"""One option changed at a time, against the defaults, on held-out training examples."""

from dataclasses import replace
from functools import partial

from benchmarks import training
from benchmarks.comparison import Comparison
from benchmarks.experiment import Experiment, Job
from benchmarks.experiments.accuracy import GRADER, INTENTS, REPLIES, TOOL_CALLS
from benchmarks.figures import SCORE_HEADER, Figures
from benchmarks.runs import Run
from benchmarks.tables import Table, stored

PYTHIA_GRADER = Run("pythia", "stress_causes", 2400, 1, 3e-5)
PYTHIA_INTENTS = Run("pythia", "intents", 1600, 3, 3e-5)
MEASURES = {"chrF": "chrF", "Repeats": "repeats", "Runaways": "runaways", "Tokens": "tokens"}


def changed(runs, **options):
    return [replace(run, options=options) for run in runs]


# Each is tried where it changes the vocabulary or the training.
ROWS = [
    *changed([PYTHIA_INTENTS], disabled_rules=("copied_values",)),
    *changed([PYTHIA_GRADER], disabled_rules=("word_edges",)),
    *changed([PYTHIA_GRADER], disabled_rules=("varying_prompts",)),
    *changed([GRADER, REPLIES, INTENTS], disabled_steps=("loops",)),
    *changed([INTENTS, TOOL_CALLS], own_answers=True),
]


def measure(run, folders):
    """The model with the default options takes the control's place."""
    scoring = Comparison(run, "tuning")
    examples = scoring.examples(folders)

    def summary(variant):
        answers = scoring.answers(training.trained(variant, folders), examples)
        return scoring.summary(folders, examples, answers)

    return {"control": summary(replace(run, options={})), "adapted": summary(run)}


def _change(run):
    ((option, value),) = run.options.items()
    if option.startswith("disabled_"):
        return "No " + ", ".join(f"`{name}`" for name in value)
    return f"`{option}={value}`"


def ablations_table(results):
    table = Table(["Change", "Model, task, examples × epochs", *SCORE_HEADER, *MEASURES])
    for run in ROWS:
        if found := stored(results, [run.name]):
            figures = Figures(found)
            cells = [*figures.score_cells(), *map(figures.pair_cell, MEASURES.values())]
            table.add(found, _change(run), run.title, *cells)
    return table


EXPERIMENT = Experiment(
    name="ablations",
    purpose=__doc__,
    jobs=[Job(run.name, partial(measure, run)) for run in ROWS],
    tables={"ablations": ablations_table},
)
