"""Train the control and ours with the same TRL script, data and seeds, and compare their answers on the test splits.

    python benchmarks/accuracy.py [CORPORA MODELS [PATTERN ...]]    run what is missing, then print the tables

CORPORA holds a folder for each corpus. The trained models go into MODELS. Patterns pick runs by name. Each result is
stored in results/accuracy/, and a stopped run resumes from its checkpoint. With variable shapes glibc's allocator
can take many gigabytes: preload tcmalloc.
"""

from common import print_table
from runs import HEADER, Run, comparison, finish_chosen

# Each setting's runs of ours. Its controls are the same runs without the callback.
SETTINGS = {
    "Pythia-70m, `stress_causes`, 5,856 × 1": [Run("pythia", "stress_causes", 5856, 1, 1e-4)],
    "Pythia-70m, `replies`, 2,400 × 2": [Run("pythia", "replies", 2400, 2, 3e-5, seed) for seed in range(3)],
    "Pythia-70m, `replies`, 11,916 × 1": [Run("pythia", "replies", 11916, 1, 3e-5)],
    "Pythia-70m, `intents`, 1,600 × 3": [Run("pythia", "intents", 1600, 3, 3e-5, seed) for seed in range(3)],
    "Pythia-70m, `sql`, 2,552 × 3": [Run("pythia", "sql", 2552, 3, 3e-5)],
    "SmolLM2-135M, `stress_causes`, 2,400 × 1": [Run("smollm2", "stress_causes", 2400, 1, 3e-4)],
    "SmolLM2-135M, `replies`, 2,400 × 1": [Run("smollm2", "replies", 2400, 1, 3e-4)],
    "SmolLM2-135M, `tool_calls`, 1,200 × 1": [Run("smollm2", "tool_calls", 1200, 1, 3e-4, n_tests=500)],
    "SmolLM2-135M, `intents`, 1,600 × 3": [Run("smollm2", "intents", 1600, 3, 3e-4)],
    "SmolLM2-135M, `sql`, 2,552 × 1": [Run("smollm2", "sql", 2552, 1, 3e-4)],
    "SmolLM2-1.7B, LoRA, `stress_causes`, 800 × 1": [
        Run("smollm2_1.7b", "stress_causes", 800, 1, 3e-4, adapter="lora", n_tests=300)
    ],
}
# The first two settings are also scored at this (temperature, top-p).
SAMPLING, SAMPLED = (0.7, 1.0), dict(list(SETTINGS.items())[:2])


def jobs(settings, sampling=()):
    return [(each, "test", sampling) for runs in settings.values() for run in runs for each in (run.its_control, run)]


def rows(settings, sampling=()):
    for name, runs in settings.items():
        results = [[each.result("test", sampling) for each in (run.its_control, run)] for run in runs]
        pairs = list(filter(all, results))
        for cells in comparison(pairs):
            yield name, len(pairs), *cells


if __name__ == "__main__":
    finish_chosen(jobs(SETTINGS) + jobs(SAMPLED, SAMPLING))
    header = ["Model, task, examples × epochs", "Seeds", *HEADER]
    print_table(header, rows(SETTINGS))
    print_table(header, rows(SAMPLED, SAMPLING))
