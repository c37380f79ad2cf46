"""Prose in one stage, with `own_answers=False`, against a plain fine-tune. The limits on quality are the default's."""

from dataclasses import replace

from benchmarks.comparison import Comparison
from benchmarks.experiment import Experiment
from benchmarks.experiments.accuracy import GRADER, REPLIES
from benchmarks.figures import SCORE_HEADER, Figures
from benchmarks.limits import check_limits, limits_cell
from benchmarks.tables import Table, stored

COMPARISONS = [Comparison(replace(run, options={"own_answers": False})) for run in (GRADER, REPLIES)]
MEASURES = {"chrF": "chrF", "Repeats": "repeats", "Length": "length", "Variety": "variety"}


def one_stage_table(results):
    table = Table(["Model, task, examples × epochs", *SCORE_HEADER, *MEASURES, "Fewer tokens", "Limits"])
    for comparison in COMPARISONS:
        if found := stored(results, [comparison.name]):
            figures = Figures(found)
            cells = [*figures.score_cells(), *map(figures.pair_cell, MEASURES.values()), figures.saving_cell()]
            table.add(found, comparison.run.title, *cells, limits_cell(check_limits(figures)))
    return table


EXPERIMENT = Experiment(
    name="one_stage",
    purpose=__doc__,
    jobs=[comparison.job for comparison in COMPARISONS],
    tables={"one_stage": one_stage_table},
)
