"""One-off runs on held-out training examples, for settling a recipe. Their results stay beside their models."""

import ast

from benchmarks.experiment import BenchmarkError, Experiment
from benchmarks.experiments.accuracy import WRITING
from benchmarks.figures import SCORE_HEADER, Figures
from benchmarks.limits import check_limits, limits_cell
from benchmarks.tables import Table

MEASURES = {"chrF": "chrF", **WRITING, "Tokens": "tokens"}


def parse_options(texts):
    """`NAME=VALUE` as a dict. A value is Python or plain text. A `disabled_` option takes names with commas."""
    options = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals:
            raise BenchmarkError(f"The option {text!r} has no value. Write it as NAME=VALUE.")
        try:
            options[name] = ast.literal_eval(value)
        except (ValueError, SyntaxError):
            options[name] = tuple(value.split(",")) if name.startswith("disabled_") else value
    return options


def trials_table(results):
    table = Table(["Run", *SCORE_HEADER, *MEASURES, "Fewer tokens", "Time", "Limits"])
    for name, result in results.items():
        figures = Figures([result])
        cells = [*figures.score_cells(), *map(figures.pair_cell, MEASURES.values())]
        costs = [figures.saving_cell(), figures.time_cell()]
        table.add([result], name, *cells, *costs, limits_cell(check_limits(figures)))
    return table


def trials(jobs=()):
    return Experiment(name="trials", purpose=__doc__, jobs=jobs, tables={"trials": trials_table})
