"""Count a corpus's words, and its runs of words, a block at a time. No document is kept."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vocabx_hf.tokenizer.byte_level import FALLBACK_BYTE
from vocabx_hf.vocabulary.bpe.encode import TokenSequences
from vocabx_hf.vocabulary.bpe.train import MergeLimits
from vocabx_hf.vocabulary.kernels.hashing import Interner, hash_strings, keys_of_runs
from vocabx_hf.vocabulary.kernels.jit import Array
from vocabx_hf.vocabulary.lattice.atoms import Atomiser, Steps
from vocabx_hf.vocabulary.lattice.build import Block, gather
from vocabx_hf.vocabulary.lattice.marks import ANSWER_EDGE, UNTOUCHABLE
from vocabx_hf.vocabulary.lattice.usage import Usage, base_path, steps_across_answer_edges
from vocabx_hf.vocabulary.methods.interface import MethodInput


@dataclass(frozen=True)
class Runs:
    """Distinct sequences, each with how often it occurs."""

    members: TokenSequences
    usage: Usage
    frozen: Array
    """By member: whether it may not be joined to the one before it."""


@dataclass(frozen=True)
class Counts:
    words: list[str]
    usage: Usage
    protected: Array
    """By word: whether it occurs in a copied value or across an answer's edge."""
    runs: Runs


class _UsageCounter:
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
        np.bitwise_or.at(self.usage.sketch, met & 0xFFFFFFFF, np.uint64(1) << (met >> 32 & 63).astype(np.uint64))

    def first(self, n_items: int) -> Usage:
        return Usage(*(column[:n_items] for column in self.usage))


def count(given: MethodInput, joins: Callable[[str], object] | None = None, pattern: str | None = None) -> Counts:
    """Runs are made of two or more neighbouring words that `joins` accepts."""
    builder = given.new_builder(Atomiser(pattern or given.base.pattern, False))
    word_counter, run_counter, interner = _UsageCounter(), _UsageCounter(), Interner()
    joinable, protected, members, lengths = np.zeros(0, bool), [], [np.zeros(0, np.int32)], [np.zeros(1, np.int64)]
    for block in builder.blocks(given.documents):
        words, word_protected, at = _words_of(block, builder.atomiser.steps)
        new_words = builder.atomiser.pretokens[len(joinable) :]
        joinable = np.concatenate((joinable, np.array([bool(joins and joins(word)) for word in new_words], bool)))
        word_counter.add(words, block.document[at], len(joinable))
        protected.append(np.unique(words[word_protected]))

        document, segment, inside = block.document[at], np.cumsum(block.atom == 0)[at], joinable[words]
        joined = inside[1:] & inside[:-1] & (np.diff(document) == 0) & (np.diff(segment) == 0)
        edges = np.flatnonzero(np.diff(joined, prepend=False, append=False))
        starts, ends = edges[::2], edges[1::2] + 1
        opens_step = np.diff(at, prepend=-1) > 0
        frozen = (
            word_protected
            | np.roll(word_protected, 1)
            | (opens_step & (block.marks[at] & (ANSWER_EDGE | UNTOUCHABLE) > 0))
        )
        flagged = (2 * words + frozen).astype(np.int32)
        numbers, firsts = interner.add(keys_of_runs(flagged, starts, ends))
        members.append(flagged[gather(np.column_stack((starts, ends)).ravel(), 2 * firsts)])
        lengths.append((ends - starts)[firsts])
        run_counter.add(numbers, document[starts], len(interner))

    flagged = np.concatenate(members)
    sequences = TokenSequences(flagged >> 1, np.cumsum(np.concatenate(lengths)))
    is_protected = np.isin(np.arange(len(joinable)), np.concatenate(protected))
    runs = Runs(sequences, run_counter.first(len(interner)), flagged & 1 > 0)
    return Counts(builder.atomiser.pretokens, word_counter.first(len(joinable)), is_protected, runs)


def _words_of(block: Block, steps: Steps) -> tuple[Array, Array, Array]:
    """Each word that the pattern finds, whether it is protected, and the position of its step."""
    visited = base_path(block.step, steps.stride)
    taken = block.step[visited]
    at = np.repeat(np.flatnonzero(visited), np.diff(steps.starts)[taken])
    protected = steps_across_answer_edges(block.marks, visited) | ((block.marks & UNTOUCHABLE) > 0)
    return steps.pretokens[gather(steps.starts, taken)], protected[at], at


def by_frequency(given: MethodInput, limit: int, as_macro: bool) -> MergeLimits:
    """Plain frequency, as in the papers. A pair needs as many examples as the preset asks of a macro or a subword."""
    return MergeLimits(limit, 1, given.budget.min_examples if as_macro or given.budget.is_for_training else 1)


def reserved(given: MethodInput) -> Array:
    """The hashes of the strings that no merge may produce."""
    names = [token["content"] for token in given.base.added]
    names += [] if given.base.byte_level else filter(FALLBACK_BYTE.fullmatch, given.base.tokens)
    return np.unique(hash_strings([name.encode() for name in names])[0])
