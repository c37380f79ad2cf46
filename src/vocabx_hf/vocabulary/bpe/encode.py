"""The base's BPE over integer arrays, with any subset of its tokens."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from vocabx_hf.tokenizer.base import BaseBpe
from vocabx_hf.tokenizer.byte_level import byte_tokens
from vocabx_hf.vocabulary.kernels import Array, compiled

# Merging scans for the best pair, so a longer pre-token is merged a window at a time. Only estimates depend on it.
_WINDOW = 512
_NO_MERGE = np.iinfo(np.int32).max


class TokenSequences(NamedTuple):
    """String `i` is `tokens[starts[i]:starts[i + 1]]`."""

    tokens: Array
    starts: Array

    def uses(self, counts: Array, n_tokens: int) -> Array:
        """How often each token occurs, if string `i` does `counts[i]` times."""
        return np.bincount(self.tokens, np.repeat(counts, np.diff(self.starts)), n_tokens).astype(np.int64)


class Strings:
    """Strings as tokenizer.json writes them, ready to be encoded again and again."""

    def __init__(self, base: BaseBpe, strings: Sequence[str]) -> None:
        self._base = base
        self._codes = np.frombuffer("".join(strings).encode("utf-32-le"), np.int32)
        self._starts = np.cumsum([0, *map(len, strings)])

    @classmethod
    def of_texts(cls, base: BaseBpe, texts: Iterable[str]) -> Strings:
        return cls(base, list(map(base.to_token_string, texts)))

    def encode(
        self, kept: Array, whole: Array | None = None, merges: Array | None = None
    ) -> tuple[TokenSequences, Array]:
        """Each string's tokens, and the rank of the last merge that it took, or -1.

        A string whose entry in `whole` is a kept token is that token, whatever the merges would do. `merges`
        stands in for the base's merges among the kept tokens.
        """
        symbols = self._base.token_of_code[self._codes]
        known = (symbols >= 0) & kept[symbols]
        # A character with no token falls back to its bytes. They never merge, so one byte stands for all.
        n_symbols = np.where(known, 1, 1 + np.searchsorted([0x80, 0x800, 0x10000], self._codes, side="right"))
        symbols = np.where(known, symbols, self._base.index[byte_tokens(self._base.byte_level)[0xFF]])
        starts = np.concatenate(([0], np.cumsum(n_symbols)))[self._starts]
        if whole is None:
            whole = np.full(len(starts) - 1, -1)
        whole = np.where((whole >= 0) & kept[whole], whole, -1).astype(np.int32)
        usable = self._base.merges_within(kept) if merges is None else np.ones(len(merges), bool)
        symbols = np.repeat(symbols, n_symbols).astype(np.int32)
        merges = self._base.merges if merges is None else merges
        tokens, starts, last_merges = _merge_all(symbols, starts, whole, merges, usable)
        return TokenSequences(tokens, starts), last_merges


@compiled
def pair_key(left: int, right: int) -> int:
    return (np.int64(left) << 32) | np.int64(right)  # type: ignore[return-value]


@compiled
def _merge_all(symbols: Array, starts: Array, whole: Array, merges: Array, usable: Array) -> tuple[Array, Array, Array]:
    table = _rank_table(merges, usable)
    tokens = np.empty_like(symbols)
    new_starts = np.zeros_like(starts)
    last_merges = np.full(len(whole), -1, np.int32)
    ranks = np.empty(_WINDOW, np.int32)
    end = 0
    for string in range(len(whole)):
        if whole[string] >= 0:
            tokens[end] = whole[string]
            end += 1
        else:
            for start in range(starts[string], starts[string + 1], _WINDOW):
                n = min(_WINDOW, starts[string + 1] - start)
                for i in range(n):
                    tokens[end + i] = symbols[start + i]
                for i in range(n - 1):
                    ranks[i] = _rank(table, tokens[end + i], tokens[end + i + 1])
                while n > 1:
                    best = 0
                    for i in range(1, n - 1):
                        if ranks[i] < ranks[best]:
                            best = i
                    if ranks[best] == _NO_MERGE:
                        break
                    last_merges[string] = ranks[best]
                    tokens[end + best] = merges[ranks[best], 2]
                    n -= 1
                    for i in range(best + 1, n):
                        tokens[end + i], ranks[i] = tokens[end + i + 1], ranks[i + 1]
                    for i in range(max(best - 1, 0), min(best + 1, n - 1)):
                        ranks[i] = _rank(table, tokens[end + i], tokens[end + i + 1])
                end += n
        new_starts[string + 1] = end
    return tokens[:end], new_starts, last_merges


@compiled
def _rank_table(merges: Array, usable: Array) -> Array:
    """An open-addressed table of (pair, rank)."""
    size = 2
    while size < 2 * usable.sum() + 2:
        size *= 2
    table = np.full((size, 2), _NO_MERGE, np.int64)
    for rank in range(len(merges)):
        if usable[rank]:
            key = pair_key(merges[rank, 0], merges[rank, 1])
            slot = _slot(table, key)
            table[slot, 0], table[slot, 1] = key, rank
    return table


@compiled
def _slot(table: Array, key: int) -> int:
    slot = (key * 0x2545F4914F6CDD1D >> 40) & (len(table) - 1)
    while table[slot, 0] != key and table[slot, 1] != _NO_MERGE:
        slot = (slot + 1) & (len(table) - 1)
    return slot


@compiled
def _rank(table: Array, left: int, right: int) -> int:
    return table[_slot(table, pair_key(left, right)), 1]
