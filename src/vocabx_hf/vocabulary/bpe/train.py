"""Train byte-pair merges over weighted sequences. The subword layer and every baseline share this."""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vocabx_hf.tokenizer.byte_level import FALLBACK_BYTE, bytes_of_token
from vocabx_hf.tokenizer.patterns import MAX_MACRO_BYTES
from vocabx_hf.vocabulary.bpe.encode import TokenSequences, pair_key
from vocabx_hf.vocabulary.kernels import Array, Interner, compiled, hash_strings
from vocabx_hf.vocabulary.lattice.usage import Usage, distinct_documents

_TOO_LONG = MAX_MACRO_BYTES + 1

_PAIR = np.dtype([("weight", "f8"), ("key", "i8"), ("link", "i4")], align=True)
_PLACE = np.dtype([("token", "i4"), ("pair", "i4"), ("before", "i4"), ("after", "i4"), ("sequence", "i4")])


class TokenBytes(NamedTuple):
    """What merging needs to know of each token, and which tokens may be joined."""

    hash: Array
    scale: Array
    n_bytes: Array
    n_continuing: Array
    """Bytes at its start that belong to a character begun earlier."""
    n_owed: Array
    """Bytes that its last character still lacks."""


def describe_tokens(tokens: Sequence[str], byte_level: bool) -> TokenBytes:
    strings = [bytes_of_token(token, byte_level) for token in tokens]
    n_bytes = np.array([len(string) for string in strings], np.int64)
    edges = _edges(np.frombuffer(b"".join(strings), np.uint8), n_bytes)
    if not byte_level:  # Two fallback bytes joined would decode as their names.
        n_bytes[[i for i, token in enumerate(tokens) if FALLBACK_BYTE.fullmatch(token)]] = _TOO_LONG
    return TokenBytes(*hash_strings(strings), n_bytes, *edges)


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


@compiled
def _join(token_bytes: TokenBytes, left: int, right: int, new: int) -> bool:
    """Describe the joined token at `new`. It may complete a character or join whole ones, and no more."""
    token_bytes.hash[new] = token_bytes.hash[left] * token_bytes.scale[right] + token_bytes.hash[right]
    token_bytes.scale[new] = token_bytes.scale[left] * token_bytes.scale[right]
    token_bytes.n_bytes[new] = token_bytes.n_bytes[left] + token_bytes.n_bytes[right]
    only_continues = token_bytes.n_continuing[right] == token_bytes.n_bytes[right]
    n_still_owed = token_bytes.n_owed[left] - token_bytes.n_bytes[right]
    token_bytes.n_owed[new] = n_still_owed if only_continues else token_bytes.n_owed[right]
    starts_whole = token_bytes.n_continuing[left] == 0
    ends_well = only_continues or token_bytes.n_owed[new] == 0
    return starts_whole and ends_well and token_bytes.n_bytes[new] <= MAX_MACRO_BYTES


class Merges(NamedTuple):
    pairs: Array
    """Merge `i` joins these two tokens, and makes token `n + i` where there were `n` at the start."""
    gains: Array
    hashes: Array
    encoded: TokenSequences
    n_competing: int

    def as_strings(self, tokens: Sequence[str]) -> list[tuple[str, str]]:
        """The pairs as strings, given those of the tokens at the start."""
        names, merges = list(tokens), []
        for left, right in self.pairs.tolist():
            merges.append((names[left], names[right]))
            names.append(names[left] + names[right])
        return merges


class MergeLimits(NamedTuple):
    limit: int
    """The most merges, competing ones included."""
    threshold: float
    min_documents: int
    discount: float = 0.0
    """A pair that occurs in `n` documents gains `(n - discount) / n` of its weight."""


class CompetingMerges(NamedTuple):
    """Merges trained elsewhere, in order. The next is taken whenever no pair here gains more."""

    gains: Array
    ready: Array
    """By token: how many competing merges must have been taken before it may merge."""
    max_own: int
    """The most merges to make here."""


def learn_merges(
    sequences: TokenSequences,
    usage: Usage,
    frozen: Array,
    token_bytes: TokenBytes,
    taken: Array,
    rule: MergeLimits,
    competing: CompetingMerges | None = None,
) -> Merges:
    """Merge the best pair, again and again, while it gains the threshold. Among equals the lowest tokens go first.

    No merge joins a token that the mask `frozen` picks to the one before it, or produces a string whose hash is in
    `taken`.
    """
    n_tokens = len(token_bytes.hash)
    lengths = np.diff(sequences.starts)
    competing = competing or CompetingMerges(np.zeros(0), np.zeros(n_tokens, np.int32), rule.limit)
    room = min(rule.limit, competing.max_own, len(sequences.tokens))
    rule = rule._replace(limit=min(rule.limit, room + len(competing.gains)), threshold=float(rule.threshold))
    token_bytes = TokenBytes(*(np.pad(column, (0, room)) for column in token_bytes))
    competing = competing._replace(ready=np.pad(competing.ready, (0, room)))

    places = np.empty(len(sequences.tokens), _PLACE)
    at = np.arange(len(places), dtype=np.int32)
    places["token"], places["pair"], places["before"], places["after"] = sequences.tokens, -1, at - 1, at + 1
    places["sequence"] = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    places["before"][sequences.starts[:-1][lengths > 0]] = places["after"][sequences.starts[1:][lengths > 0] - 1] = -1
    at = at[places["after"] >= 0]
    keys = sequences.tokens[at].astype(np.uint64) << np.uint64(32) | sequences.tokens[at + 1].astype(np.uint64)
    places["pair"][at] = Interner().add(keys)[0]
    del at, keys

    pairs, gains, n_competing = _learn(places, usage, frozen, token_bytes, taken, rule, competing, n_tokens)
    alive = places["token"] >= 0
    starts = np.concatenate(([0], np.cumsum(alive)))[sequences.starts]
    encoded = TokenSequences(places["token"][alive], starts)
    return Merges(pairs, gains, token_bytes.hash[n_tokens:][: len(pairs)], encoded, n_competing)


@compiled
def _learn(
    places: Array, usage: Usage, frozen: Array, token_bytes: TokenBytes, taken: Array,
    rule: MergeLimits, competing: CompetingMerges, n_tokens: int,
) -> tuple[Array, Array, int]:  # fmt: skip
    """Each pair has a linked list of its places, and waits in a heap under a gain that can only have fallen."""
    # A merge adds at most two links and two pairs for each place that it removes. Unused pages are never touched.
    pairs, links = np.empty(3 * len(places), _PAIR), np.empty((3 * len(places), 2), np.int32)
    n_pairs = n_links = n_offered = n_merges = n_competing = 0
    for at in range(len(places)):
        if places[at].pair >= 0:
            n_pairs = _link(places, at, places[at].pair, pairs, n_pairs, links, n_links, usage.weight)
            n_links += 1
    heap = [(0.0, -1, -1)]
    made = set(taken)
    waiting: list[tuple[Any, int]] = [(len(competing.gains) + 2, -1)]
    gains = np.empty(len(token_bytes.hash) - n_tokens)
    merges = np.empty((len(gains), 2), np.int64)
    beside = np.full((len(token_bytes.hash), 2), -1, np.int32)

    while n_merges + n_competing < rule.limit:
        for pair in range(n_offered, n_pairs):
            left, right = pairs[pair].key >> 32, pairs[pair].key & 0xFFFFFFFF
            ready = max(competing.ready[left], competing.ready[right])
            if pairs[pair].weight >= rule.threshold and ready <= n_competing:
                heapq.heappush(heap, (-pairs[pair].weight, pairs[pair].key, pair))
            elif pairs[pair].weight >= rule.threshold:
                heapq.heappush(waiting, (np.int64(ready), pair))
        n_offered = n_pairs
        while waiting[0][0] <= n_competing:
            pair = heapq.heappop(waiting)[1]
            heapq.heappush(heap, (-pairs[pair].weight, pairs[pair].key, pair))
        is_full = n_merges == len(gains)
        if n_competing < len(competing.gains) and (is_full or competing.gains[n_competing] >= -heap[0][0]):
            n_competing += 1
            continue

        bound, key, pair = heapq.heappop(heap)
        if pair < 0 or is_full:
            break
        gain, found = pairs[pair].weight, [0][:0]
        if gain >= -bound * (1 - 1e-9):
            found = _places_of(pair, pairs, links, places)
            gain = _gain(found, places, usage, frozen, rule)
        if gain < -bound or not found:
            if gain >= rule.threshold:
                heapq.heappush(heap, (-gain, key, pair))
            continue
        left, right, new = key >> 32, key & 0xFFFFFFFF, n_tokens + n_merges
        if not _join(token_bytes, left, right, new) or token_bytes.hash[new] in made:
            continue
        made.add(token_bytes.hash[new])
        merges[n_merges, 0], merges[n_merges, 1], gains[n_merges] = left, right, gain
        n_merges += 1
        n_pairs, n_links = _apply(found, new, places, pairs, n_pairs, links, n_links, usage.weight, beside)
    return merges[:n_merges], gains[:n_merges], n_competing


@compiled
def _link(places: Array, at: Any, pair: Any, pairs: Array, n_pairs: int, links: Array, link: int, weight: Array) -> int:
    """Note that a pair, which may be the next new one, occurs at a place. Returns the number of pairs."""
    if pair == n_pairs:
        pairs[pair].weight, pairs[pair].link = 0, -1
        pairs[pair].key = pair_key(places[at].token, places[places[at].after].token)
    places[at].pair = pair
    pairs[pair].weight += weight[places[at].sequence]
    links[link, 0], links[link, 1], pairs[pair].link = at, pairs[pair].link, link
    return max(n_pairs, pair + 1)


@compiled
def _places_of(pair: int, pairs: Array, links: Array, places: Array) -> list[int]:
    """Where a pair still occurs, left to right and without overlaps."""
    found, link = [0][:0], pairs[pair].link
    while link >= 0:
        at, link = links[link, 0], links[link, 1]
        if places[at].pair == pair:
            found.append(at)
    apart, used = [0][:0], -1
    while found:
        at = found.pop()
        if at != used:
            apart.append(at)
            used = places[at].after
    return apart


@compiled
def _gain(found: list[int], places: Array, usage: Usage, frozen: Array, rule: MergeLimits) -> float:
    weight, n_counted, sketch = 0.0, 0, np.uint64(0)
    for at in found:
        sequence = places[at].sequence
        if frozen[places[at].after]:
            return 0.0
        weight += usage.weight[sequence]
        n_counted += usage.n_documents[sequence]
        sketch |= usage.sketch[sequence]
    n_documents = distinct_documents(n_counted, sketch)
    return weight * (1 - rule.discount / n_documents) if n_documents >= rule.min_documents else 0.0


@compiled
def _apply(
    found: list[int], new: int, places: Array, pairs: Array, n_pairs: int, links: Array, n_links: int, weight: Array,
    beside: Array,
) -> tuple[int, int]:  # fmt: skip
    """Every pair that this makes holds the new token, so `beside` finds it by the other token and its side."""
    for at in found:
        gone = places[at].after
        for neighbour in (np.int64(places[at].before), at, np.int64(gone)):
            if neighbour >= 0 and places[neighbour].pair >= 0:
                pairs[places[neighbour].pair].weight -= weight[places[at].sequence]
                places[neighbour].pair = -1
        places[at].token, places[gone].token, places[at].after = new, -1, places[gone].after
        if places[at].after >= 0:
            places[places[at].after].before = at
    first_pair = n_pairs
    for at in found:
        before, after = places[at].before, places[at].after
        for side, (start, other) in enumerate(((before, before), (np.int32(at), after))):
            if other >= 0 and places[start].pair < 0:
                if beside[places[other].token, side] < first_pair:
                    beside[places[other].token, side] = n_pairs
                pair = beside[places[other].token, side]
                n_pairs = _link(places, start, pair, pairs, n_pairs, links, n_links, weight)
                n_links += 1
    return n_pairs, n_links
