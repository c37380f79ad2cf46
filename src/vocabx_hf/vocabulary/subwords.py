"""Learn domain subwords: merges that go on from where the base's stop, in the text that macros leave."""

from __future__ import annotations

import heapq
from typing import NamedTuple

import numpy as np

from vocabx_hf.vocabulary.base import Base
from vocabx_hf.vocabulary.bpe import Segmentation, pair_key
from vocabx_hf.vocabulary.hashing import hash_strings
from vocabx_hf.vocabulary.jit import Array, compiled
from vocabx_hf.vocabulary.miners import MAX_MACRO_BYTES
from vocabx_hf.vocabulary.replay import Usage, distinct_documents
from vocabx_hf.vocabulary.spelling import FALLBACK_BYTE, unspell

_TOO_LONG = MAX_MACRO_BYTES + 1


class Traits(NamedTuple):
    """What merging needs to know of each token."""

    hash: Array
    scale: Array
    n_bytes: Array
    n_continuing: Array
    """Bytes at its start that belong to a character begun earlier."""
    n_owed: Array
    """Bytes that its last character still lacks."""


class Subwords(NamedTuple):
    pairs: Array
    """Subword `i` joins these two tokens, and is itself token `len(base.tokens) + i`."""
    gains: Array
    hashes: Array
    segmentation: Segmentation


def traits_of(base: Base) -> Traits:
    strings = [unspell(token, base.byte_level) for token in base.tokens]
    n_bytes = np.array([len(string) for string in strings])
    edges = _edges(np.frombuffer(b"".join(strings), np.uint8), n_bytes)
    if not base.byte_level:  # Two fallback bytes joined would decode as their names.
        n_bytes[[i for i, token in enumerate(base.tokens) if FALLBACK_BYTE.fullmatch(token)]] = _TOO_LONG
    return Traits(*hash_strings(strings), n_bytes, *edges)


@compiled
def _edges(data: Array, n_bytes: Array) -> tuple[Array, Array]:
    n_continuing, n_owed = np.zeros_like(n_bytes), np.zeros_like(n_bytes)
    at = 0
    for token in range(len(n_bytes)):
        for i in range(n_bytes[token]):
            byte = data[at + i]
            if byte >> 6 != 2:
                n_owed[token] = (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0)
            elif n_continuing[token] == i:
                n_continuing[token] += 1
            else:
                n_owed[token] -= 1
        at += n_bytes[token]
    return n_continuing, n_owed


def learn_subwords(
    segmentation: Segmentation,
    usage: Usage,
    frozen: Array,
    traits: Traits,
    taken: Array,
    *,
    threshold: float,
    limit: int,
    min_documents: int,
) -> Subwords:
    """Merge the best pair, again and again, while it gains `threshold`.

    No merge applies in a `frozen` piece or spells a string whose hash is in the sorted array `taken`.
    """
    limit = min(limit, len(segmentation.tokens))
    grown = Traits(*(np.concatenate((column, np.zeros(limit, column.dtype))) for column in traits))
    tokens = segmentation.tokens.copy()
    piece = np.repeat(np.arange(len(frozen)), np.diff(segmentation.starts))
    pairs, gains = _learn(tokens, piece, usage, frozen, grown, taken, threshold, limit, min_documents)
    alive = tokens >= 0
    starts = np.concatenate(([0], np.cumsum(alive)))[segmentation.starts]
    hashes = grown.hash[len(traits.hash) :][: len(pairs)]
    return Subwords(pairs, gains, hashes, Segmentation(tokens[alive], starts))


@compiled
def _learn(
    tokens: Array,
    piece: Array,
    usage: Usage,
    frozen: Array,
    traits: Traits,
    taken: Array,
    threshold: float,
    limit: int,
    min_documents: int,
) -> tuple[Array, Array]:
    """Each pair has a linked list of its places, and waits in a heap under a gain that can only have fallen."""
    n = len(tokens)
    after, before = np.full(n, -1), np.full(n, -1)
    for at in range(n - 1):
        if piece[at] == piece[at + 1]:
            after[at], before[at + 1] = at + 1, at
    links = np.empty((3 * n, 2), np.int64)
    n_links = 0
    heads = {-1: -1}
    made = {np.uint64(0)}
    heap = [(0.0, -1)]
    pairs, gains = np.empty((limit, 2), np.int64), np.empty(limit)
    n_merges = 0
    changed = [at for at in range(n) if after[at] >= 0]

    while n_merges < limit:
        fresh = []
        for at in changed:
            if tokens[at] >= 0 and after[at] >= 0:
                key = pair_key(tokens[at], tokens[after[at]])
                if key not in heads:
                    heads[key] = -1
                    fresh.append(key)
                if heads[key] < 0 or links[heads[key], 0] != at:
                    links[n_links, 0], links[n_links, 1] = at, heads[key]
                    heads[key] = n_links
                    n_links += 1
        changed.clear()
        for key in fresh:
            gain = _gain(_places(key, heads[key], links, tokens, after), piece, usage, frozen, min_documents)
            if gain >= threshold:
                heapq.heappush(heap, (-gain, key))

        stale_gain, key = heapq.heappop(heap)
        if key < 0:
            break
        places = _places(key, heads[key], links, tokens, after)
        gain = _gain(places, piece, usage, frozen, min_documents)
        if gain < -stale_gain:
            if gain >= threshold:
                heapq.heappush(heap, (-gain, key))
            continue
        left, right, new = key >> 32, key & 0xFFFFFFFF, len(traits.hash) - limit + n_merges
        if not _join(traits, left, right, new) or traits.hash[new] in made:
            continue
        if taken[min(np.searchsorted(taken, traits.hash[new]), len(taken) - 1)] == traits.hash[new]:
            continue
        made.add(traits.hash[new])
        pairs[n_merges, 0], pairs[n_merges, 1], gains[n_merges] = left, right, gain
        n_merges += 1
        for at in places:
            gone = after[at]
            tokens[at], tokens[gone], after[at] = new, -1, after[gone]
            if after[at] >= 0:
                before[after[at]] = at
            if before[at] >= 0:
                changed.append(before[at])
            changed.append(at)
    return pairs[:n_merges], gains[:n_merges]


@compiled
def _places(key: int, link: int, links: Array, tokens: Array, after: Array) -> list[int]:
    """Where a pair still stands, left to right and without overlaps."""
    found = []
    while link >= 0:
        at, link = links[link, 0], links[link, 1]
        if tokens[at] >= 0 and after[at] >= 0 and pair_key(tokens[at], tokens[after[at]]) == key:
            found.append(at)
    places, used = found[:0], -1
    while found:
        at = found.pop()
        if at != used:
            places.append(at)
            used = after[at]
    return places


@compiled
def _gain(places: list[int], piece: Array, usage: Usage, frozen: Array, min_documents: int) -> float:
    weight, n_counted, signature = 0.0, 0, np.uint64(0)
    for at in places:
        if frozen[piece[at]]:
            return 0.0
        weight += usage.weight[piece[at]]
        n_counted += usage.n_documents[piece[at]]
        signature |= usage.signature[piece[at]]
    n_documents = distinct_documents(n_counted, signature)
    return weight * (n_documents - 1) / n_documents if n_documents >= min_documents else 0.0


@compiled
def _join(traits: Traits, left: int, right: int, new: int) -> bool:
    """Describe the joined token at `new`. It may complete a character or join whole ones, and no more."""
    traits.hash[new] = traits.hash[left] * traits.scale[right] + traits.hash[right]
    traits.scale[new] = traits.scale[left] * traits.scale[right]
    traits.n_bytes[new] = traits.n_bytes[left] + traits.n_bytes[right]
    only_continues = traits.n_continuing[right] == traits.n_bytes[right]
    traits.n_owed[new] = traits.n_owed[left] - traits.n_bytes[right] if only_continues else traits.n_owed[right]
    whole_start = traits.n_continuing[left] == 0
    return whole_start and traits.n_bytes[new] <= MAX_MACRO_BYTES and (only_continues or traits.n_owed[new] == 0)
