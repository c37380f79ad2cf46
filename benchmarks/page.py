"""Put the tables into the docs. A table runs from its marker, `<!-- table: NAME -->`, to the next empty line."""

import re
from pathlib import Path

from benchmarks.experiment import BenchmarkError
from benchmarks.experiments import EXPERIMENTS
from benchmarks.results import load_results

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
MARKED_TABLE = re.compile(r"^(?P<marker><!-- table: (?P<name>\w+) -->)\n(?:.+\n)*", re.MULTILINE)


def with_tables(text, results_folder):
    """The page, with each marked table made anew from the stored results."""
    owners = {name: experiment for experiment in EXPERIMENTS.values() for name in experiment.tables}

    def made_anew(match):
        name = match["name"]
        if name not in owners:
            raise BenchmarkError(f"The page asks for the table {name!r}. The tables are: {', '.join(owners)}.")
        experiment = owners[name]
        table = experiment.tables[name](load_results(results_folder / experiment.name))
        return f"{match['marker']}\n{table.markdown()}\n"

    return MARKED_TABLE.sub(made_anew, text)
