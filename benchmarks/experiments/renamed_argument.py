"""Tool calls with one argument renamed, which a model gets right only by reading the definition."""

from benchmarks.comparison import Comparison
from benchmarks.experiment import Experiment
from benchmarks.experiments.accuracy import TOOL_CALLS
from benchmarks.figures import SCORE_HEADER, Figures
from benchmarks.limits import check_limits, limits_cell
from benchmarks.tables import Table, stored

COMPARISON = Comparison(TOOL_CALLS, "renamed")


def renamed_argument_table(results):
    table = Table(["Model, task, examples × epochs", *SCORE_HEADER, "Runaways", "Fewer tokens", "Limit"])
    if found := stored(results, [COMPARISON.name]):
        figures = Figures(found)
        limit = limits_cell({"right calls": check_limits(figures)["right calls"]})
        cells = [*figures.score_cells(), figures.pair_cell("runaways"), figures.saving_cell()]
        table.add(found, TOOL_CALLS.title, *cells, limit)
    return table


EXPERIMENT = Experiment(
    name="renamed_argument",
    purpose=__doc__,
    jobs=[COMPARISON.job],
    tables={"renamed_argument": renamed_argument_table},
)
