"""The default callback against a plain fine-tune, on the test splits."""

from dataclasses import replace
from typing import NamedTuple

from benchmarks.analysis import analysis_job
from benchmarks.comparison import Comparison
from benchmarks.experiment import Experiment
from benchmarks.figures import SCORE_HEADER, Figures
from benchmarks.limits import check_limits, limits_cell
from benchmarks.runs import Run
from benchmarks.tables import NOT_MEASURED, Table, stored

# Where `rates` has searched, a rate is the control's best.
GRADER = Run("smollm2", "stress_causes", 2400, 1, 3e-4)
REPLIES = Run("smollm2", "replies", 2400, 1, 3e-4)
TOOL_CALLS = Run("smollm2", "tool_calls", 1200, 1, 3e-4)
INTENTS = Run("smollm2", "intents", 1600, 3, 3e-4)


class Row(NamedTuple):
    run: Run
    min_saving: float
    """The percent fewer tokens that the project requires."""
    n_seeds: int = 1
    n_tests: int | None = None

    def comparisons(self, **settings):
        runs = [replace(self.run, seed=seed) for seed in range(self.n_seeds)]
        return [Comparison(run, n_tests=self.n_tests, **settings) for run in runs]

    def results(self, results):
        return stored(results, [comparison.name for comparison in self.comparisons()])

    def expected_saving(self, results):
        """The range that `vocabx analyze` gave, if it has been run."""
        found = results.get(analysis_job(self.run).name)
        return found and (found.values["least"], found.values["most"])

    def title(self, found):
        return self.run.title + (f", {len(found)} seeds" if len(found) > 1 else "")


# These two are also sampled, and compared with a longer control.
MAIN_ROWS = [
    Row(GRADER, min_saving=72, n_seeds=2),
    Row(REPLIES, min_saving=33, n_seeds=2),
]
ROWS = [
    *MAIN_ROWS,
    Row(Run("pythia", "replies", 11916, 1, 3e-5), min_saving=45),
    # This control has learnt many of its answers by heart.
    Row(Run("pythia", "stress_causes", 1200, 4, 1e-4), min_saving=60),
    Row(Run("smollm2_1.7b", "stress_causes", 800, 1, 3e-4, lora=True), min_saving=60, n_tests=300),
    Row(Run("smollm2", "word_problems", 1934, 1, 3e-4), min_saving=25),
    Row(TOOL_CALLS, min_saving=43, n_tests=500),
    Row(INTENTS, min_saving=65, n_seeds=2),
]
WRITING = {
    "Repeats": "repeats",
    "Invented": "invented",
    "Length": "length",
    "Variety": "variety",
    "Runaways": "runaways",
    "Malformed": "malformed",
    "Departures": "departures",
}


def scores_table(results):
    cost_header = ["Fewer tokens", "Estimated", "Required", "Time"]
    table = Table(["Model, task, examples × epochs", *SCORE_HEADER, "chrF", *cost_header])
    for row in ROWS:
        if found := row.results(results):
            figures = Figures(found)
            n_tests, score, interval = figures.score_cells()
            if "unseen tools" in figures.scores:
                score += f"; unseen tools {figures.pair_cell('unseen tools')}"
            expected = row.expected_saving(results)
            estimate = "{:.0f}% to {:.0f}%".format(*expected) if expected else NOT_MEASURED
            costs = [figures.saving_cell(), estimate, f"{row.min_saving}%", figures.time_cell()]
            table.add(found, row.title(found), n_tests, score, interval, figures.pair_cell("chrF"), *costs)
    return table


def writing_table(results):
    table = Table(["Model, task, examples × epochs", *WRITING, "Limits"])
    for row in ROWS:
        if found := row.results(results):
            figures = Figures(found)
            cells = [figures.pair_cell(measure) for measure in WRITING.values()]
            table.add(found, row.title(found), *cells, limits_cell(check_limits(figures, row.min_saving)))
    return table


EXPERIMENT = Experiment(
    name="accuracy",
    purpose=__doc__,
    jobs=[
        *(comparison.job for row in ROWS for comparison in row.comparisons()),
        *(analysis_job(row.run) for row in ROWS),
    ],
    tables={"accuracy": scores_table, "writing": writing_table},
)
