"""A hash of byte strings that survives joining, so compiled loops can tell whether a token exists already."""

from collections.abc import Sequence

import numpy as np

from vocabx_hf.vocabulary.jit import Array, compiled

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def hash_strings(strings: Sequence[bytes]) -> tuple[Array, Array]:
    """(hash, scale) of each string. The hash of `a + b` is `hash[a] * scale[b] + hash[b]`."""
    lengths = np.array([len(string) for string in strings], np.int64)
    return _hash(np.frombuffer(b"".join(strings), np.uint8), lengths)


@compiled
def _hash(data: Array, lengths: Array) -> tuple[Array, Array]:
    hashes = np.zeros(len(lengths), np.uint64)
    scales = np.ones(len(lengths), np.uint64)
    at = 0
    for i in range(len(lengths)):
        for _ in range(lengths[i]):
            hashes[i] = hashes[i] * _MULTIPLIER + np.uint64(data[at]) + np.uint64(1)
            scales[i] *= _MULTIPLIER
            at += 1
    return hashes, scales
