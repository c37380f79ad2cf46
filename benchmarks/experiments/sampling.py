"""Sampled answers against the control's: are they as good, and as varied?"""

from benchmarks.experiment import Experiment
from benchmarks.experiments.accuracy import MAIN_ROWS
from benchmarks.figures import SCORE_HEADER, Figures
from benchmarks.limits import check_limits, limits_cell
from benchmarks.tables import Table

# A usual setting for chat, and the model's own distribution.
TEMPERATURES = (0.7, 1)
MEASURES = {"chrF": "chrF", "Repeats": "repeats", "Length": "length", "Variety": "variety"}


def sampling_table(results):
    table = Table(["Model, task, examples × epochs", "Temperature", *SCORE_HEADER, *MEASURES, "Fewer tokens", "Limits"])
    for temperature in TEMPERATURES:
        for row in MAIN_ROWS:
            if found := row.results(results, temperature=temperature):
                figures = Figures(found)
                cells = [*figures.score_cells(), *map(figures.pair_cell, MEASURES.values()), figures.saving_cell()]
                # Variety is shown, and has no limit here.
                checks = check_limits(figures)
                limited = {name: checks[name] for name in (*figures.scores, "repeats", "length")}
                table.add(found, row.title(found), temperature, *cells, limits_cell(limited))
    return table


EXPERIMENT = Experiment(
    name="sampling",
    purpose=__doc__,
    jobs=[
        comparison.job
        for temperature in TEMPERATURES
        for row in MAIN_ROWS
        for comparison in row.comparisons(temperature=temperature)
    ],
    tables={"sampling": sampling_table},
)
