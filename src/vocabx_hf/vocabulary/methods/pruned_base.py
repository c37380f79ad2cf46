"""For the methods that keep the base's BPE: its tokens and the new ones compete for rows by frequency."""

from __future__ import annotations

import numpy as np

from vocabx_hf.vocabulary.bpe import Segmentation, Strings
from vocabx_hf.vocabulary.jit import Array
from vocabx_hf.vocabulary.methods.counting import Counts
from vocabx_hf.vocabulary.methods.task import Task
from vocabx_hf.vocabulary.usage import Usage


def encode_words(task: Task, counts: Counts) -> Segmentation:
    spelt = list(map(task.base.spell, counts.words))
    whole = np.array([task.base.index.get(word, -1) for word in spelt], np.int32)
    return Strings(task.base, spelt).encode(task.ancestry.usable, whole)[0]


def base_values(task: Task, tokens: Segmentation, usage: Usage) -> Array:
    weight, n_documents = task.ancestry.usage(tokens, usage)
    return task.ancestry.values(weight, n_documents, np.zeros_like(n_documents), 1)


def share_rows(task: Task, values: Array, gains: Array, parents: Array | None = None) -> tuple[Array, int]:
    """A mask of the base's tokens to keep, and how many of the new ones, which come best first.

    A merge's `parents` stay for as long as it does, so no token is left unreachable.
    """
    gains, values = np.minimum.accumulate(gains), values.copy()
    if parents is not None:
        of_base = parents < len(values)
        np.maximum.at(values, parents[of_base], np.column_stack((gains, gains))[of_base])
        task.ancestry.raise_parents(values)
    best = np.argsort(-np.concatenate((values, gains)), kind="stable")[: task.n_rows]
    n_new = int((best >= len(values)).sum())
    return task.ancestry.best(values, task.n_rows - n_new), n_new
