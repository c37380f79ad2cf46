"""Multi-word tokenization (Gee et al. 2023): the most frequent word n-grams become tokens, matched left to right."""

from __future__ import annotations

import numpy as np

from vocabx_hf.tokenizer.patterns import MAX_MACRO_BYTES
from vocabx_hf.vocabulary.bpe.encode import TokenSequences
from vocabx_hf.vocabulary.bpe.prune import token_usage
from vocabx_hf.vocabulary.kernels.hashing import Interner, keys_of_runs
from vocabx_hf.vocabulary.kernels.jit import Array
from vocabx_hf.vocabulary.methods.baselines.counting import Runs, count
from vocabx_hf.vocabulary.methods.baselines.pruned_base import base_values, encode_words, share_vocabulary
from vocabx_hf.vocabulary.methods.interface import MethodInput, NewToken, Selection

MAX_WORDS = 5


def choose(given: MethodInput) -> Selection:
    base, counts = given.base, count(given, bool)
    limit, frequencies = min(given.budget.max_macros, given.n_free), {}
    for n_words in range(2, MAX_WORDS + 1):
        for frequency, words in zip(*_commonest(counts.runs, n_words, given.budget.min_examples, limit), strict=True):
            text = "".join(counts.words[word] for word in words)
            if len(text.encode()) <= MAX_MACRO_BYTES and base.to_token_string(text) not in base.index:
                frequencies[text] = float(frequency)
    ranked = sorted(frequencies, key=lambda text: (-frequencies[text], text))[:limit]
    values = base_values(given, encode_words(given, counts), counts.usage)
    kept, n_new = share_vocabulary(given, values, np.array([frequencies[text] for text in ranked]))

    macros = ranked[:n_new]
    new_tokens = [
        NewToken(base.to_token_string(text), "phrase", int(frequencies[text]), frequencies[text]) for text in macros
    ]
    tokens, merges = base.pruned(kept)
    return Selection(tokens + [new.token for new in new_tokens], merges, new_tokens, macros)


def _commonest(runs: Runs, n_words: int, min_documents: int, limit: int) -> tuple[Array, Array]:
    """The frequencies and the words of the commonest n-grams that never cross a protected edge."""
    words, run_starts = runs.members
    fits = np.arange(len(words)) + n_words <= np.repeat(run_starts[1:], np.diff(run_starts))
    starts = np.flatnonzero(fits)
    grams, firsts = Interner().add(keys_of_runs(words, starts, starts + n_words))
    by_run = TokenSequences(grams, np.searchsorted(starts, run_starts))
    frequency, n_documents = token_usage(by_run, runs.usage, len(firsts))
    frequency[n_documents < min_documents] = 0
    for offset in range(1, n_words):
        frequency[grams[runs.frozen[starts + offset]]] = 0
    best = np.argsort(-frequency, kind="stable")[: min(limit, np.count_nonzero(frequency))]
    return frequency[best], words[starts[firsts[best], None] + np.arange(n_words)]
