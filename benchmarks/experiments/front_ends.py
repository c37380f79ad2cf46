"""The same LoRA run with the callback, through TRL and through a script in the style of Unsloth's notebooks."""

import os
from pathlib import Path

from benchmarks import models, training
from benchmarks.comparison import Comparison
from benchmarks.experiment import Experiment, Job
from benchmarks.limits import is_within, limits_cell
from benchmarks.programs import run_program
from benchmarks.results import write_json
from benchmarks.runs import Run
from benchmarks.tables import Table, stored

# An adapter needs a higher rate than a full fine-tune to learn the task in one short epoch.
COMPARISON = Comparison(Run("smollm2", "intents", 800, 1, 1e-3, lora=True))
SCRIPT = Path(__file__).parents[1] / "unsloth_script.py"
# In points, either way, of exact match and of the saving.
MAX_DIFFERENCE = 3


def through_unsloth(run, folders, through_trl):
    folder = through_trl.folder.with_name(f"{through_trl.folder.name}.unsloth")
    if not (folder / "merged" / "tokenizer.json").exists():
        settings = {
            "model": models.MODELS[run.model].location,
            "chats": [example["prompt"] + example["completion"] for example in training.examples_of(run, folders)],
            "rank": training.LORA_RANK,
            "batch_size": training.BATCH_SIZE,
            "learning_rate": run.learning_rate,
            "seed": run.seed,
        }
        write_json(folder / "settings.json", settings)
        run_program(os.environ["UNSLOTH_PYTHON"], SCRIPT, folder)
    return through_trl._replace(folder=folder / "merged")


def measure(folders):
    examples = COMPARISON.examples(folders)
    through_trl = training.trained(COMPARISON.run, folders)
    pair = {"TRL": through_trl, "Unsloth": through_unsloth(COMPARISON.run, folders, through_trl)}
    return {
        name: COMPARISON.summary(folders, examples, COMPARISON.answers(model, examples)) for name, model in pair.items()
    }


def front_ends_table(results):
    table = Table(["Model, task, examples × epochs", "Tests", "Exact match: TRL, Unsloth", "Tokens saved", "Limits"])
    for result in stored(results, [COMPARISON.name]):
        summaries = [result.values["TRL"], result.values["Unsloth"]]
        figures = {
            "exact match": [summary["scores"]["exact match"] for summary in summaries],
            "saving": [100 * (1 - summary["tokens"] / summary["length"]) for summary in summaries],
        }
        limits = {name: is_within(abs(trl - unsloth), high=MAX_DIFFERENCE) for name, (trl, unsloth) in figures.items()}
        cells = ["{:.1f}, {:.1f}".format(*pair) for pair in figures.values()]
        table.add([result], COMPARISON.run.title, summaries[0]["answers"], *cells, limits_cell(limits))
    return table


EXPERIMENT = Experiment(
    name="front_ends",
    purpose=__doc__,
    jobs=[Job(COMPARISON.name, measure, needs="unsloth")],
    tables={"front_ends": front_ends_table},
)
