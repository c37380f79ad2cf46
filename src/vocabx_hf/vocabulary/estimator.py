"""Estimate a replay of the whole corpus from a replay of a sample.

How often a candidate occurs is counted exactly. Only what it saves at each occurrence, after the tokens already
chosen have taken their share, comes from the sample. A candidate that the sample seldom or never shows gets that
figure from its like: those of its miner, its length and its frequency.
"""

from __future__ import annotations

import numpy as np

from vocabx_hf.vocabulary.jit import Array, compiled
from vocabx_hf.vocabulary.lattice import Lattice
from vocabx_hf.vocabulary.miners import Candidates
from vocabx_hf.vocabulary.overflow import Overflow, add_weights
from vocabx_hf.vocabulary.replay import Replay

# A candidate's like counts for as much as this many occurrences of its own.
PRIOR_USES = 2


class Estimator:
    """The sample is the lattice's first `n_blocks` blocks."""

    def __init__(self, lattice: Lattice, candidates: Candidates, overflow: Overflow | None, n_blocks: int) -> None:
        self.n_blocks = n_blocks
        end = lattice.blocks[n_blocks - 1].stop
        sample, rest = np.zeros((2, len(candidates.parent)))
        add_weights(sample, candidates.deepest[:end], lattice.price[:end])
        add_weights(rest, candidates.deepest[end:], lattice.price[end:])
        self._in_sample = _with_descendants(sample, candidates.parent)
        in_lattice = self._in_sample + _with_descendants(rest, candidates.parent)
        self._in_all = in_lattice + (_with_descendants(overflow.weight, candidates.parent) if overflow else 0)
        self.share = float(self._in_sample[0] / self._in_all[0]) if self._in_sample[0] else 1.0
        self.lattice_share = float(in_lattice[0] / self._in_all[0]) if in_lattice[0] else 1.0

        price = in_lattice / np.maximum(candidates.last - candidates.first, 1)
        n_uses = self._in_all / np.maximum(price, 1e-9)
        self._prior = PRIOR_USES * price
        self._n_documents = candidates.n_documents * self._in_all / np.maximum(in_lattice, 1e-9)
        length, frequency = (np.log2(1 + size).astype(np.int32) for size in (candidates.n_atoms**2, n_uses))
        self._like = 2 * ((frequency * 32 + length) * 8 + candidates.miner)

    def extend(self, sample: Replay, live: Array, chosen: Array) -> Replay:
        in_sample, in_all, prior = self._in_sample[live], self._in_all[live], self._prior[live]
        like = self._like[live] + chosen[live]
        expected = np.bincount(like, sample.saving) / np.maximum(np.bincount(like, in_sample), 1e-9)
        saving = in_all * (sample.saving + prior * expected[like]) / np.maximum(in_sample + prior, 1e-9)
        n_documents = self._n_documents[live]
        burst = saving / np.maximum(n_documents, 1)
        return Replay(saving, n_documents, burst, sample.cost / self.share, sample.dearest_cost / self.share)


@compiled
def _with_descendants(weight: Array, parent: Array) -> Array:
    total = weight.copy()
    for node in range(len(parent) - 1, 0, -1):
        total[parent[node]] += total[node]
    return total
