"""Count a corpus's words, and its runs of words, a block at a time. No document is kept."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vocabx_hf.corpus.shelf import Shelf
from vocabx_hf.vocabulary.atoms import Steps
from vocabx_hf.vocabulary.bpe import Segmentation
from vocabx_hf.vocabulary.hashing import Numbering, keys_of_runs
from vocabx_hf.vocabulary.jit import Array
from vocabx_hf.vocabulary.lattice import COPIED, WALL, Block, Layout, gather
from vocabx_hf.vocabulary.usage import Usage, base_path, protected_steps


@dataclass(frozen=True)
class Runs:
    """Distinct sequences, each with how often it stands."""

    members: Segmentation
    usage: Usage
    frozen: Array
    """By member: whether it may not be joined to the one before it."""


@dataclass(frozen=True)
class Counts:
    words: list[str]
    usage: Usage
    protected: Array
    """By word: whether it stands in a copied value or across an answer's edge."""
    runs: Runs


class _Tally:
    def __init__(self) -> None:
        self.usage = Usage.none(0)

    def add(self, items: Array, documents: Array, n_items: int) -> None:
        """No document comes in two calls."""
        if n_items > len(self.usage.weight):
            self.usage = Usage(*map(np.concatenate, zip(self.usage, Usage.none(n_items), strict=True)))
        np.add.at(self.usage.weight, items, 1.0)
        met = np.sort(documents.astype(np.int64) << 32 | items)
        met = met[np.diff(met, prepend=-1) > 0]
        np.add.at(self.usage.n_documents, met & 0xFFFFFFFF, 1)
        np.bitwise_or.at(self.usage.signature, met & 0xFFFFFFFF, np.uint64(1) << (met >> 32 & 63).astype(np.uint64))

    def first(self, n_items: int) -> Usage:
        return Usage(*(column[:n_items] for column in self.usage))


def count(documents: Shelf, layout: Layout, joins: Callable[[str], object] | None) -> Counts:
    """Runs are made of two or more neighbouring words that `joins` accepts."""
    word_tally, run_tally, numbering = _Tally(), _Tally(), Numbering()
    joinable, protected, members, lengths = np.zeros(0, bool), [], [np.zeros(0, np.int32)], [np.zeros(1, np.int64)]
    for block in layout.blocks(documents):
        words, word_protected, at = _words_of(block, layout.atomiser.steps)
        new_words = layout.atomiser.pieces[len(joinable) :]
        joinable = np.concatenate((joinable, np.array([bool(joins and joins(word)) for word in new_words], bool)))
        word_tally.add(words, block.document[at], len(joinable))
        protected.append(np.unique(words[word_protected]))

        document, stretch, inside = block.document[at], np.cumsum(block.atom == 0)[at], joinable[words]
        joined = inside[1:] & inside[:-1] & (np.diff(document) == 0) & (np.diff(stretch) == 0)
        edges = np.flatnonzero(np.diff(joined, prepend=False, append=False))
        starts, ends = edges[::2], edges[1::2] + 1
        opens_step = np.diff(at, prepend=-1) > 0
        frozen = word_protected | np.roll(word_protected, 1) | (opens_step & (block.marks[at] & (WALL | COPIED) > 0))
        flagged = (2 * words + frozen).astype(np.int32)
        numbers, firsts = numbering.add(keys_of_runs(flagged, starts, ends))
        members.append(flagged[gather(np.column_stack((starts, ends)).ravel(), 2 * firsts)])
        lengths.append((ends - starts)[firsts])
        run_tally.add(numbers, document[starts], len(numbering))

    flagged = np.concatenate(members)
    sequences = Segmentation(flagged >> 1, np.cumsum(np.concatenate(lengths)))
    is_protected = np.isin(np.arange(len(joinable)), np.concatenate(protected))
    runs = Runs(sequences, run_tally.first(len(numbering)), flagged & 1 > 0)
    return Counts(layout.atomiser.pieces, word_tally.first(len(joinable)), is_protected, runs)


def _words_of(block: Block, steps: Steps) -> tuple[Array, Array, Array]:
    """Each word that the pattern finds, whether it is protected, and the position of its step."""
    visited = base_path(block.step, steps.stride)
    taken = block.step[visited]
    at = np.repeat(np.flatnonzero(visited), np.diff(steps.starts)[taken])
    return steps.pieces[gather(steps.starts, taken)], protected_steps(block.marks, visited)[at], at
