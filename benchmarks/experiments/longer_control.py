"""The default callback against a control that trains as long as both of its stages."""

from benchmarks.experiment import Experiment
from benchmarks.experiments.accuracy import MAIN_ROWS
from benchmarks.figures import SCORE_HEADER, Figures
from benchmarks.tables import Table

# One for each stage of a run of one epoch.
CONTROL_EPOCHS = 2
MEASURES = {"chrF": "chrF", "Repeats": "repeats", "Invented": "invented", "Length": "length"}


def longer_control_table(results):
    table = Table(["Model, task, examples × epochs", *SCORE_HEADER, *MEASURES, "Fewer tokens"])
    for row in MAIN_ROWS:
        if found := row.results(results, control_epochs=CONTROL_EPOCHS):
            figures = Figures(found)
            cells = map(figures.pair_cell, MEASURES.values())
            table.add(found, row.title(found), *figures.score_cells(), *cells, figures.saving_cell())
    return table


EXPERIMENT = Experiment(
    name="longer_control",
    purpose=__doc__,
    jobs=[comparison.job for row in MAIN_ROWS for comparison in row.comparisons(control_epochs=CONTROL_EPOCHS)],
    tables={"longer_control": longer_control_table},
)
