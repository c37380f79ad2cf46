"""Find the control's best learning rate on held-out training examples. `accuracy.py` gives that rate to both sides.

python benchmarks/rates.py [CORPORA MODELS [PATTERN ...]]    run what is missing, then print the table
"""

from common import print_table
from runs import Run, finish_chosen

RATES = (1e-5, 3e-5, 1e-4)
# (model, task, examples, epochs)
SETTINGS = [("pythia", "replies", 2400, 2), ("pythia", "stress_causes", 2400, 1)]


def controls(setting):
    return [Run(*setting, rate, control=True) for rate in RATES]


def rows():
    for setting in SETTINGS:
        results = [run.result("tuning") for run in controls(setting)]
        for measure in results[0]["scores"] if all(results) else ():
            yield f"`{setting[1]}`", measure, *(f"{result['scores'][measure]:.1f}" for result in results)


if __name__ == "__main__":
    finish_chosen([(run, "tuning") for setting in SETTINGS for run in controls(setting)])
    print_table(["Task", "Measure", *(f"{rate:.0e}".replace("-0", "-") for rate in RATES)], rows())
