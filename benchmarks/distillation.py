"""Convert trained controls with `vocabx distill`, and compare each student with its teacher on the test split.

    python benchmarks/distillation.py CORPORA MODELS

The arguments are those of accuracy.py.
"""

import json
import subprocess
import sys
from pathlib import Path

import tasks
from common import VOCABX, digest, key_of, print_table
from runs import HEADER, Run, comparison

REPLIES = Run("pythia", "replies", 2400, 4, 3e-5, control=True)
# name: (the teacher, the student's examples, whether they keep their answers, its epochs)
SETTINGS = {
    "Pythia-70m, `replies`, 2,400 examples": (REPLIES, 2400, True, 2),
    "Pythia-70m, `replies`, 11,916 prompts alone": (REPLIES, 11916, False, 1),
    "SmolLM2-135M, `replies`, 2,400 examples": (Run("smollm2", "replies", 2400, 1, 3e-4, control=True), 2400, True, 2),
}


def converted(teacher_folder, rows, epochs):
    folder = Path(f"{teacher_folder}-distilled.{digest(key_of(epochs, rows))}")
    if not (folder / "config.json").exists():
        data = Path(f"{folder}.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        command = [VOCABX, "distill", "--model", teacher_folder, "--data", data, "-o", folder, "--epochs", epochs]
        if subprocess.run(list(map(str, command))).returncode > 1:  # 1 is a verdict of `worse`.
            sys.exit(f"{folder} failed.")
    return folder


def rows(corpora, models):
    for name, (teacher, n_examples, with_answers, epochs) in SETTINGS.items():
        teacher.finish(corpora, models, "test")
        training, test = (tasks.examples(corpora, teacher.task, split) for split in ("train", "test"))
        given = [each if with_answers else {"messages": each["prompt"]} for each in training[:n_examples]]
        student = teacher.score(test, converted(teacher.trained(corpora, models), given, epochs), training)
        yield from ((name, *cells) for cells in comparison([(teacher.result("test"), student)]))


if __name__ == "__main__":
    print_table(["Model and data", *HEADER], rows(*sys.argv[1:]))
