"""Merges that are free to cross words, trained on text as a tokenizer with no word pattern splits it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from vocabx_hf.vocabulary.bpe import Segmentation, Strings
from vocabx_hf.vocabulary.choice import NewToken
from vocabx_hf.vocabulary.jit import Array
from vocabx_hf.vocabulary.merging import Merges, learn_merges
from vocabx_hf.vocabulary.methods.counting import Counts, Runs
from vocabx_hf.vocabulary.methods.task import Task
from vocabx_hf.vocabulary.traits import traits_of
from vocabx_hf.vocabulary.usage import Usage

_PARTS_AT_A_TIME = 20_000
# Long runs are encoded in parts, cut before a word, where the earlier merges seldom cross anyway.
_WORDS_PER_PART = 24


def encode_runs(task: Task, counts: Counts, encode: Callable[[Strings], Segmentation]) -> Runs:
    """The runs as tokens in place of words. A protected word's tokens are all frozen."""
    (words, run_starts), spelt = counts.runs.members, np.array(list(map(task.base.spell, counts.words)), object)
    spaced = np.flatnonzero(np.array([word[0] == " " and word[1:2].isalpha() for word in counts.words], bool)[words])
    cuts = (run_starts, np.flatnonzero(counts.runs.frozen), spaced[::_WORDS_PER_PART])
    edges = np.unique(np.concatenate(cuts))
    texts = ["".join(spelt[words[start:end]]) for start, end in pairwise(edges.tolist())]
    batches = range(0, len(texts) + 1, _PARTS_AT_A_TIME)
    parts = [encode(Strings(task.base, texts[first : first + _PARTS_AT_A_TIME])) for first in batches]
    lengths = np.concatenate([np.diff(part.starts) for part in parts])
    starts = np.concatenate(([0], np.cumsum(lengths)))
    opens_frozen = counts.runs.frozen[edges[:-1]]
    frozen = np.repeat(opens_frozen & counts.protected[words[edges[:-1]]] & (np.diff(edges) == 1), lengths)
    frozen[starts[:-1]] |= opens_frozen
    tokens = np.concatenate([part.tokens for part in parts])
    return Runs(Segmentation(tokens, starts[np.searchsorted(edges, run_starts)]), counts.runs.usage, frozen)


def merge_runs(task: Task, runs: Runs, names: Sequence[str], held: Array, limit: int) -> Merges:
    """`names` spells the tokens, and `held` picks those that have a row already."""
    traits = traits_of(names, task.base.byte_level)
    taken = np.concatenate((task.reserved, traits.hash[held]))
    return learn_merges(runs.members, runs.usage, runs.frozen, traits, taken, task.rule(limit, as_macro=True))


def listed(merges: Merges, names: Sequence[str], usage: Usage, kind: str) -> list[NewToken]:
    uses = merges.segmentation.uses(usage.weight, len(names) + len(merges.gains))[len(names) :].tolist()
    columns = (merges.spelt(names), uses, merges.gains.tolist())
    return [NewToken(left + right, kind, *figures) for (left, right), *figures in zip(*columns, strict=True)]
