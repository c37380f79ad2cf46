"""What merging needs to know of each token, and which tokens may be joined."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vocabx_hf.vocabulary.hashing import hash_strings
from vocabx_hf.vocabulary.jit import Array, compiled
from vocabx_hf.vocabulary.miners import MAX_MACRO_BYTES
from vocabx_hf.vocabulary.spelling import FALLBACK_BYTE, unspell

_TOO_LONG = MAX_MACRO_BYTES + 1


class Traits(NamedTuple):
    hash: Array
    scale: Array
    n_bytes: Array
    n_continuing: Array
    """Bytes at its start that belong to a character begun earlier."""
    n_owed: Array
    """Bytes that its last character still lacks."""


def traits_of(tokens: Sequence[str], byte_level: bool) -> Traits:
    strings = [unspell(token, byte_level) for token in tokens]
    n_bytes = np.array([len(string) for string in strings], np.int64)
    edges = _edges(np.frombuffer(b"".join(strings), np.uint8), n_bytes)
    if not byte_level:  # Two fallback bytes joined would decode as their names.
        n_bytes[[i for i, token in enumerate(tokens) if FALLBACK_BYTE.fullmatch(token)]] = _TOO_LONG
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


@compiled
def join(traits: Traits, left: int, right: int, new: int) -> bool:
    """Describe the joined token at `new`. It may complete a character or join whole ones, and no more."""
    traits.hash[new] = traits.hash[left] * traits.scale[right] + traits.hash[right]
    traits.scale[new] = traits.scale[left] * traits.scale[right]
    traits.n_bytes[new] = traits.n_bytes[left] + traits.n_bytes[right]
    only_continues = traits.n_continuing[right] == traits.n_bytes[right]
    traits.n_owed[new] = traits.n_owed[left] - traits.n_bytes[right] if only_continues else traits.n_owed[right]
    whole_start = traits.n_continuing[left] == 0
    return whole_start and traits.n_bytes[new] <= MAX_MACRO_BYTES and (only_continues or traits.n_owed[new] == 0)
