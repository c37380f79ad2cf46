"""Multi-word tokenization (Gee et al. 2023): the most frequent word n-grams become tokens, matched left to right."""

from __future__ import annotations

import numpy as np

from vocabx_hf.vocabulary.bpe import Segmentation
from vocabx_hf.vocabulary.choice import Choice, NewToken
from vocabx_hf.vocabulary.hashing import Numbering, keys_of_runs
from vocabx_hf.vocabulary.jit import Array
from vocabx_hf.vocabulary.methods.counting import Runs
from vocabx_hf.vocabulary.methods.pruned_base import base_values, encode_words, share_rows
from vocabx_hf.vocabulary.methods.task import Task
from vocabx_hf.vocabulary.miners import MAX_MACRO_BYTES
from vocabx_hf.vocabulary.pruning import token_usage

MAX_WORDS = 5


def choose(task: Task) -> Choice:
    base, counts = task.base, task.count(bool)
    limit, frequencies = min(task.budget.max_macros, task.n_free), {}
    for n_words in range(2, MAX_WORDS + 1):
        for frequency, words in zip(*_commonest(counts.runs, n_words, task.budget.min_documents, limit), strict=True):
            text = "".join(counts.words[word] for word in words)
            if len(text.encode()) <= MAX_MACRO_BYTES and base.spell(text) not in base.index:
                frequencies[text] = float(frequency)
    ranked = sorted(frequencies, key=lambda text: (-frequencies[text], text))[:limit]
    values = base_values(task, encode_words(task, counts), counts.usage)
    kept, n_new = share_rows(task, values, np.array([frequencies[text] for text in ranked]))

    macros = ranked[:n_new]
    new_tokens = [NewToken(base.spell(text), "phrase", int(frequencies[text]), frequencies[text]) for text in macros]
    tokens, merges = base.pruned(kept)
    return Choice(tokens + [new.token for new in new_tokens], merges, new_tokens, macros)


def _commonest(runs: Runs, n_words: int, min_documents: int, limit: int) -> tuple[Array, Array]:
    """The frequencies and the words of the commonest n-grams that never cross a protected edge."""
    words, run_starts = runs.members
    fits = np.arange(len(words)) + n_words <= np.repeat(run_starts[1:], np.diff(run_starts))
    starts = np.flatnonzero(fits)
    grams, firsts = Numbering().add(keys_of_runs(words, starts, starts + n_words))
    by_run = Segmentation(grams, np.searchsorted(starts, run_starts))
    frequency, n_documents = token_usage(by_run, runs.usage, len(firsts))
    frequency[n_documents < min_documents] = 0
    for offset in range(1, n_words):
        frequency[grams[runs.frozen[starts + offset]]] = 0
    best = np.argsort(-frequency, kind="stable")[: min(limit, np.count_nonzero(frequency))]
    return frequency[best], words[starts[firsts[best], None] + np.arange(n_words)]
