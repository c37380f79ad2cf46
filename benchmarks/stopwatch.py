"""Time a training run and its first stage, across restarts."""

import os
import time

import torch
from transformers import TrainerCallback

from benchmarks.results import read_json, write_json


def now():
    """On a CPU, the time that this process and its children have computed, which other work hardly changes."""
    if torch.cuda.is_available():
        return time.monotonic()
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


class Stopwatch(TrainerCallback):
    """Keeps its times in a file. A resumed run goes on from the time of its last checkpoint."""

    def __init__(self, path, resumes):
        self._path = path
        self._times = {"seconds": 0, "first_stage_seconds": None, "was_resumed": resumes, "is_finished": False}
        if resumes and path.exists():
            self._times = read_json(path) | {"was_resumed": True}
        self._start = now() - self._times["seconds"]

    def on_train_begin(self, *_, **__):
        self._save()

    def on_save(self, *_, **__):
        self._save()

    def on_train_end(self, *_, **__):
        if self._times["first_stage_seconds"] is None:
            self._times["first_stage_seconds"] = self._elapsed()
        self._save()

    def finish(self):
        self._times["is_finished"] = True
        self._save()

    def _elapsed(self):
        return round(now() - self._start, 2)

    def _save(self):
        self._times["seconds"] = self._elapsed()
        write_json(self._path, self._times)
