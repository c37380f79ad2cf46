"""BoundlessBPE (Schmidt et al. 2025), in the two phases of "Faster Superword Tokenization".

Phase 1 is ordinary BPE. Phase 2 replays its merges against *supermerges* of neighbouring words that have become
one token each, and takes whichever pair is more frequent. `tokenizers` cannot merge words after it has split them,
so the file matches the superwords longest first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import regex
from tokenizers import models

from vocabx_hf.corpus.patterns import BY_CHARACTER
from vocabx_hf.vocabulary.choice import Choice
from vocabx_hf.vocabulary.merging import Merges, Rivals, learn_merges
from vocabx_hf.vocabulary.methods.across_words import listed
from vocabx_hf.vocabulary.methods.counting import Counts
from vocabx_hf.vocabulary.methods.task import Task
from vocabx_hf.vocabulary.methods.word_bpe import WordBpe
from vocabx_hf.vocabulary.traits import traits_of

_ELIGIBLE = regex.compile(r"\p{L}")
# Tried before the base's pattern. The papers' patterns take digits by threes.
_OWN_WORDS = rf"{BY_CHARACTER}|\p{{N}}{{1,3}}"
_PRIVATE_USE = 0x10000


class Trained(NamedTuple):
    pattern: str
    counts: Counts
    bpe: WordBpe
    supermerges: Merges
    """Over words. Its rivals are the ordinary merges that are kept."""


def train(task: Task) -> Trained:
    base, pattern = task.base, f"{_OWN_WORDS}|{task.base.pattern}"
    counts = task.count(_ELIGIBLE.search, pattern)
    bpe, runs = WordBpe(task, counts), counts.runs
    tokens, starts = bpe.encode(len(bpe.merges))
    n_merges_to_whole = np.maximum(tokens[starts[:-1]] - bpe.n_base + 1, 0)
    ready = np.where(np.diff(starts) == 1, n_merges_to_whole, len(bpe.merges) + 1).astype(np.int32)
    traits = traits_of(list(map(base.spell, counts.words)), base.byte_level)
    taken = np.concatenate((task.reserved, traits.hash))
    rivals = Rivals(bpe.frequencies, ready, min(task.budget.max_macros, bpe.n_free))
    supermerges = learn_merges(
        runs.members, runs.usage, runs.frozen, traits, taken, task.rule(bpe.n_free, as_macro=True), rivals
    )
    return Trained(pattern, counts, bpe, supermerges)


def choose(task: Task) -> Choice:
    pattern, counts, bpe, supermerges = trained = train(task)
    n_merges = supermerges.n_rivals
    superwords = listed(supermerges, list(map(task.base.spell, counts.words)), counts.runs.usage, "phrase")
    return Choice(
        bpe.tokens(n_merges) + [new.token for new in superwords],
        bpe.merges[:n_merges],
        bpe.new_tokens(n_merges) + superwords,
        [left + right for left, right in supermerges.spelt(counts.words)],
        encoder="words",
        pattern=pattern,
        count_own=_own_encoder(task, trained),
    )


def _own_encoder(task: Task, trained: Trained) -> Callable[[list[str]], int]:
    """BPE within each word, then the supermerges in order: a second BPE, in which each word is one character."""
    pattern, counts, bpe, supermerges = trained
    tokens = dict.fromkeys(bpe.tokens(supermerges.n_rivals))
    vocab, merges = {token: i for i, token in enumerate(tokens)}, bpe.merges[: supermerges.n_rivals]
    within = models.BPE(vocab, merges, ignore_merges=True, byte_fallback=not task.base.byte_level)
    members = np.unique(supermerges.pairs[supermerges.pairs < len(counts.words)]).tolist()
    symbols = {counts.words[word]: chr(_PRIVATE_USE + i) for i, word in enumerate(members)}
    merges = supermerges.spelt([symbols.get(word, "") for word in counts.words])
    names = dict.fromkeys([" ", *symbols.values(), *(left + right for left, right in merges)])
    across = models.BPE({name: i for i, name in enumerate(names)}, merges)
    find_words = regex.compile(pattern).findall

    def count(text: str) -> int:
        words = find_words(text)
        n_within = sum(len(within.tokenize(task.base.spell(word))) - 1 for word in words if word not in symbols)
        return n_within + len(across.tokenize("".join(symbols.get(word, " ") for word in words)))

    return lambda texts: sum(map(count, texts))
