"""Compare sampled answers with the control's, on held-out training examples: are they as good, and as varied?

python benchmarks/sampling.py [CORPORA MODELS [PATTERN ...]]    run what is missing, then print the table
"""

from common import print_table
from runs import HEADER, Run, comparison, finish_chosen

RUNS = [Run("smollm2", "replies", 2400, 1, 3e-4)]
# (temperature, top-p)
SAMPLINGS = {"Greedy": (), "0.7": (0.7, 1.0), "1": (1.0, 1.0), "1, top-p 0.9": (1.0, 0.9)}


def rows():
    for run in RUNS:
        for name, sampling in SAMPLINGS.items():
            pair = run.its_control.result("tuning", sampling), run.result("tuning", sampling)
            for cells in comparison([pair] if all(pair) else []):
                yield f"`{run.task}`", name, *cells, " and ".join(f"{each['distinct_trigrams']:.0%}" for each in pair)


if __name__ == "__main__":
    sides = [side for run in RUNS for side in (run.its_control, run)]
    finish_chosen([(side, "tuning", sampling) for side in sides for sampling in SAMPLINGS.values()])
    print_table(["Task", "Temperature", *HEADER, "Distinct trigrams"], rows())
