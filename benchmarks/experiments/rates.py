"""The control's scores at three learning rates, on held-out training examples. `accuracy` takes the best rate."""

from functools import partial

from benchmarks import training
from benchmarks.comparison import Comparison
from benchmarks.experiment import Experiment, Job
from benchmarks.runs import Run
from benchmarks.tables import Table, stored

CONTROLS = [
    *(Run("smollm2", "stress_causes", 2400, 1, rate, is_control=True) for rate in (1e-4, 3e-4, 1e-3)),
    *(Run("smollm2", "replies", 2400, 1, rate, is_control=True) for rate in (1e-4, 3e-4, 1e-3)),
    *(Run("pythia", "stress_causes", 2400, 1, rate, is_control=True) for rate in (3e-5, 1e-4, 3e-4)),
    *(Run("pythia", "replies", 2400, 2, rate, is_control=True) for rate in (1e-5, 3e-5, 1e-4)),
]


def measure(run, folders):
    scoring = Comparison(run, "tuning")
    examples = scoring.examples(folders)
    answers = scoring.answers(training.trained_control(run, folders), examples)
    return scoring.summary(folders, examples, answers)["scores"]


def rates_table(results):
    table = Table(["Model, task, examples × epochs", "Rate", "The control's scores"])
    for run in CONTROLS:
        for result in stored(results, [run.name]):
            scores = ", ".join(f"{measure} {score:.1f}" for measure, score in result.values.items())
            table.add([result], run.title, f"{run.learning_rate:.0e}", scores)
    return table


EXPERIMENT = Experiment(
    name="rates",
    purpose=__doc__,
    jobs=[Job(run.name, partial(measure, run)) for run in CONTROLS],
    tables={"rates": rates_table},
)
