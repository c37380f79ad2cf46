"""Count a corpus's words and its runs of words, a block at a time, and train merges that cross words on those."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from vocabx_hf.tokenizer.byte_level import FALLBACK_BYTE
from vocabx_hf.vocabulary.bpe.encode import Strings, TokenSequences
from vocabx_hf.vocabulary.bpe.train import CompetingMerges, MergeLimits, Merges, describe_tokens, learn_merges
from vocabx_hf.vocabulary.kernels import Array, Interner, hash_strings, keys_of_runs
from vocabx_hf.vocabulary.lattice.atoms import Atomiser, Steps
from vocabx_hf.vocabulary.lattice.build import Block, gather
from vocabx_hf.vocabulary.lattice.marks import ANSWER_EDGE, UNTOUCHABLE
from vocabx_hf.vocabulary.lattice.usage import Usage, base_path, steps_across_answer_edges
from vocabx_hf.vocabulary.methods import MethodInput

_PARTS_AT_A_TIME = 20_000
# Long runs are encoded in parts, cut before a word, where the earlier merges seldom cross anyway.
_WORDS_PER_PART = 24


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


def count(inputs: MethodInput, joins: Callable[[str], object] | None = None, pattern: str | None = None) -> Counts:
    """Runs are made of two or more neighbouring words that `joins` accepts."""
    builder = inputs.new_builder(Atomiser(pattern or inputs.base.pattern, False))
    word_counter, run_counter, interner = _UsageCounter(), _UsageCounter(), Interner()
    joinable = np.zeros(0, bool)
    protected = []
    members = [np.zeros(0, np.int32)]
    lengths = [np.zeros(1, np.int64)]
    for block in builder.blocks(inputs.documents):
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
        is_at_edge = opens_step & (block.marks[at] & (ANSWER_EDGE | UNTOUCHABLE) > 0)
        frozen = word_protected | np.roll(word_protected, 1) | is_at_edge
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


def by_frequency(inputs: MethodInput, limit: int, as_macro: bool) -> MergeLimits:
    """Plain frequency, as in the papers. A pair needs as many examples as the preset asks of a macro or a subword."""
    return MergeLimits(limit, 1, inputs.budget.min_examples if as_macro or inputs.budget.is_for_training else 1)


def reserved(inputs: MethodInput) -> Array:
    """The hashes of the strings that no merge may produce."""
    names = [token["content"] for token in inputs.base.added]
    names += [] if inputs.base.byte_level else filter(FALLBACK_BYTE.fullmatch, inputs.base.tokens)
    return np.unique(hash_strings([name.encode() for name in names])[0])


def encode_runs(inputs: MethodInput, counts: Counts, encode: Callable[[Strings], TokenSequences]) -> Runs:
    """The runs as tokens, as a tokenizer with no regex splits them. A protected word's tokens are all frozen."""
    words, run_starts = counts.runs.members
    strings = np.array(list(map(inputs.base.to_token_string, counts.words)), object)
    spaced = np.flatnonzero(np.array([word[0] == " " and word[1:2].isalpha() for word in counts.words], bool)[words])
    cuts = (run_starts, np.flatnonzero(counts.runs.frozen), spaced[::_WORDS_PER_PART])
    edges = np.unique(np.concatenate(cuts))
    texts = ["".join(strings[words[start:end]]) for start, end in pairwise(edges.tolist())]
    batches = range(0, len(texts) + 1, _PARTS_AT_A_TIME)
    parts = [encode(Strings(inputs.base, texts[first : first + _PARTS_AT_A_TIME])) for first in batches]
    lengths = np.concatenate([np.diff(part.starts) for part in parts])
    starts = np.concatenate(([0], np.cumsum(lengths)))
    opens_frozen = counts.runs.frozen[edges[:-1]]
    frozen = np.repeat(opens_frozen & counts.protected[words[edges[:-1]]] & (np.diff(edges) == 1), lengths)
    frozen[starts[:-1]] |= opens_frozen
    tokens = np.concatenate([part.tokens for part in parts])
    return Runs(TokenSequences(tokens, starts[np.searchsorted(edges, run_starts)]), counts.runs.usage, frozen)


def merge_runs(
    inputs: MethodInput,
    runs: Runs,
    names: Sequence[str],
    held: Array,
    limit: int,
    competing: CompetingMerges | None = None,
) -> Merges:
    """`names` holds the tokens' strings, and `held` picks those that are in the vocabulary already."""
    token_bytes = describe_tokens(names, inputs.base.byte_level)
    taken = np.concatenate((reserved(inputs), token_bytes.hash[held]))
    rule = by_frequency(inputs, limit, as_macro=True)
    return learn_merges(runs.members, runs.usage, runs.frozen, token_bytes, taken, rule, competing)
