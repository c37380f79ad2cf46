"""The models of `accuracy` under other conditions: sampling, a longer control, one stage, and a renamed argument."""

from dataclasses import replace
from typing import NamedTuple

from benchmarks.comparison import Comparison
from benchmarks.experiment import Experiment
from benchmarks.experiments.accuracy import MAIN_ROWS, TOOL_CALLS
from benchmarks.figures import SCORE_HEADER, Figures
from benchmarks.limits import check_limits, limits_cell
from benchmarks.tables import NOT_MEASURED, Table, stored

# Samples of a model that was trained on greedy answers are less varied. That is shown, and has no limit.
OF_SAMPLES = ("repeats", "length")
OF_GREEDY_ANSWERS = ("repeats", "invented", "length", "variety", "runaways", "malformed")
MEASURES = {"chrF": "chrF"} | {measure.title(): measure for measure in OF_GREEDY_ANSWERS}


class Condition(NamedTuple):
    title: str
    comparisons: list[Comparison]
    """One for each seed."""
    limited: tuple[str, ...] | None
    """The measures that have a limit, besides the scores. With None, nothing has one."""


def _in_one_stage(row):
    return row._replace(run=replace(row.run, options={"own_answers": False}))


CONDITIONS = [
    # A usual setting for chat, and the model's own distribution.
    *(Condition("Temperature 0.7", row.comparisons(temperature=0.7), OF_SAMPLES) for row in MAIN_ROWS),
    *(Condition("Temperature 1", row.comparisons(temperature=1), OF_SAMPLES) for row in MAIN_ROWS),
    # One epoch for each of the two stages.
    *(Condition("A control of two epochs", row.comparisons(control_epochs=2), None) for row in MAIN_ROWS),
    *(Condition("One stage", _in_one_stage(row).comparisons(), OF_GREEDY_ANSWERS) for row in MAIN_ROWS),
    Condition("A renamed argument", [Comparison(TOOL_CALLS, "renamed")], ()),
]


def _limits(condition, figures):
    if condition.limited is None:
        return NOT_MEASURED
    checks = check_limits(figures)
    return limits_cell({name: holds for name, holds in checks.items() if name in (*figures.scores, *condition.limited)})


def conditions_table(results):
    table = Table(["Condition", "Task", *SCORE_HEADER, *MEASURES, "Fewer tokens", "Limits"])
    for condition in CONDITIONS:
        if found := stored(results, [comparison.name for comparison in condition.comparisons]):
            figures = Figures(found)
            task = f"`{condition.comparisons[0].run.task}`" + (f", {len(found)} seeds" if len(found) > 1 else "")
            cells = [*figures.score_cells(), *map(figures.pair_cell, MEASURES.values()), figures.saving_cell()]
            table.add(found, condition.title, task, *cells, _limits(condition, figures))
    return table


EXPERIMENT = Experiment(
    name="conditions",
    purpose=__doc__,
    jobs=[comparison.job for condition in CONDITIONS for comparison in condition.comparisons],
    tables={"conditions": conditions_table},
)
