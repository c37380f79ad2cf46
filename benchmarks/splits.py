"""The examples of a task, by split, as prompts and completions."""

import gzip
import json
import random
from itertools import islice

from benchmarks.experiment import BenchmarkError
from benchmarks.tasks import call_of

SPLITS = ("test", "validation", "tuning", "renamed")
# The last examples of each training file. No run trains on them.
N_VALIDATION_EXAMPLES = 300
# For a run that trains on the start of a long file. 300 examples cannot show a difference of two points.
N_TUNING_EXAMPLES = 1_000
# Enough to show a difference of about three points between two models' calls.
N_RENAMED_EXAMPLES = 300
# Held-out examples call only tools that training calls too. With an argument renamed, a model must read the definition.
NEW_ARGUMENT_NAMES = {
    "account_type": "wallet",
    "airlines": "carrier",
    "area": "district",
    "city": "town",
    "cuisine": "food",
    "date": "day",
    "departure_date": "travel_day",
    "destination": "target_place",
    "destination_city": "arrival_town",
    "event_name": "title",
    "event_type": "kind",
    "genre": "style",
    "location": "place",
    "origin": "source",
    "origin_city": "home_town",
    "passengers": "travellers",
    "pickup_city": "rental_town",
    "where_to": "region",
}


def read_rows(path):
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def training_examples(folders, task):
    return _read_examples(folders, task, "train")[:-N_VALIDATION_EXAMPLES]


def held_out_examples(folders, task, split, n_trained):
    """The examples of one of `SPLITS`, for a model that was trained on the first `n_trained`."""
    if split == "test":
        return _read_examples(folders, task, "test")
    examples = _read_examples(folders, task, "train")
    if split == "validation":
        return examples[-N_VALIDATION_EXAMPLES:]
    if n_trained + N_TUNING_EXAMPLES > len(examples):
        raise BenchmarkError(
            f"A run on {n_trained:,} examples of {task} trains on part of the {split} split. Use the validation split."
        )
    tuning = examples[-N_TUNING_EXAMPLES:]
    if split == "tuning":
        return tuning
    return list(islice(_with_an_argument_renamed(reversed(tuning)), N_RENAMED_EXAMPLES))


def _read_examples(folders, task, file):
    rows = read_rows(folders.corpus(task, file))
    if "prompt" in rows[0]:
        return rows
    return [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in rows]


def _with_an_argument_renamed(examples):
    """In the definition and in the call."""
    rng = random.Random(0)
    for example in examples:
        names = [name for name in call_of(example)["arguments"] if name in NEW_ARGUMENT_NAMES]
        if names:
            name = rng.choice(names)
            yield json.loads(json.dumps(example).replace(f'"{name}"', f'"{NEW_ARGUMENT_NAMES[name]}"'))
