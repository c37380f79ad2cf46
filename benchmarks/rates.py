"""Find the control's best learning rate on held-out training examples. `accuracy.py` gives that rate to both sides.

python benchmarks/rates.py [CORPORA MODELS [PATTERN ...]]    run what is missing, then print the table
"""

from common import print_table
from runs import Run, finish_chosen

NAMES = {"pythia": "Pythia-70m", "smollm2": "SmolLM2-135M"}
TASKS = ("replies", "stress_causes")
CONTROLS = [
    *(Run("pythia", "replies", 2400, 2, rate, control=True) for rate in (1e-5, 3e-5, 1e-4)),
    *(Run("pythia", "stress_causes", 2400, 1, rate, control=True) for rate in (3e-5, 1e-4, 3e-4)),
    *(Run("smollm2", task, 2400, 1, rate, control=True) for task in TASKS for rate in (1e-4, 3e-4, 1e-3)),
]


def rows():
    for run in CONTROLS:
        if result := run.result("tuning"):
            scores = ", ".join(f"{measure} {score:.1f}" for measure, score in result["scores"].items())
            yield (
                NAMES[run.model],
                f"`{run.task}`, {run.n_examples:,} × {run.epochs}",
                f"{run.learning_rate:.0e}".replace("-0", "-"),
                scores,
            )


if __name__ == "__main__":
    finish_chosen([(run, "tuning") for run in CONTROLS])
    print_table(["Model", "Task, examples × epochs", "Rate", "The control's scores"], rows())
