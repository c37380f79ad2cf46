"""The two models' answers side by side, for reading. Scores can hide bad writing."""

import random
from fnmatch import fnmatch

from benchmarks import tasks
from benchmarks.experiment import BenchmarkError
from benchmarks.results import read_json, write_json


def save_pairs(folders, name, examples, control_answers, adapted_answers):
    pairs = [
        {
            "prompt": example["prompt"][-1]["content"],
            "reference": tasks.reference(example),
            "control": _shown(control),
            "adapted": _shown(adapted),
        }
        for example, control, adapted in zip(examples, control_answers, adapted_answers, strict=True)
    ]
    write_json(folders.models / "pairs" / f"{name}.json", pairs)


def print_pairs(folders, pattern, n_pairs):
    """The same sample for each job that matches, so that two runs can be read against each other."""
    paths = sorted(folders.models.glob("pairs/*.json"))
    chosen = [path for path in paths if fnmatch(path.stem, pattern)]
    if not chosen:
        names = "".join(f"\n  {path.stem}" for path in paths) or " none"
        raise BenchmarkError(f"No job that matches {pattern!r} has answers in {folders.models}. These have:{names}")
    for path in chosen:
        pairs = read_json(path)
        random.Random(0).shuffle(pairs)
        print(f"# {path.stem}\n")
        for pair in pairs[:n_pairs]:
            for role, text in pair.items():
                print(f"{role:>9}: {text}".replace("\n", "\\n"))
            print()


def _shown(answer):
    ending = "" if answer.stopped else ", did not stop"
    return f"{answer.text}  [{answer.n_tokens} tokens{ending}]"
