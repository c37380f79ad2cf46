"""Estimate the gains over the whole corpus from those over a sample.

How often a candidate occurs is counted exactly. Only what it saves at each occurrence, after the tokens already
chosen have taken their share, comes from the sample. For a candidate that the samples seldom or never show, that
figure backs off to the mean of its bucket: the candidates of the same miner, length and frequency.

Each round has a fresh sample, and earlier ones count for less and less. One fixed sample costs as much, but never
shows which rare candidates cover the same text, and so takes them all.
"""

import numpy as np

from vocabx_hf.vocabulary.kernels import Array, compiled
from vocabx_hf.vocabulary.lattice.build import Lattice
from vocabx_hf.vocabulary.methods.vocabx.candidates import Candidates
from vocabx_hf.vocabulary.methods.vocabx.gains import Gains, Parse
from vocabx_hf.vocabulary.methods.vocabx.spill import SpilledBlocks, add_weights

# Pseudo-count of the bucket prior.
PRIOR_USES = 1
# The share of the earlier samples' evidence that each round keeps.
MEMORY = 0.9


class Estimator:
    """A sample is `n_blocks` of the lattice's blocks, taken in turn."""

    def __init__(self, lattice: Lattice, candidates: Candidates, spilled: SpilledBlocks | None, n_blocks: int) -> None:
        self._lattice, self._candidates, self._n_blocks = lattice, candidates, n_blocks
        self._n_sampled = 0
        self.blocks: list[int] = []
        """The latest sample."""
        in_lattice = self._weights(list(range(len(lattice.blocks))))
        self._in_all = in_lattice + (_with_descendants(spilled.weight, candidates.parent) if spilled else 0)
        self.lattice_share = float(in_lattice[0] / self._in_all[0]) if in_lattice[0] else 1.0
        self.share = self.lattice_share * n_blocks / len(lattice.blocks)

        price = in_lattice / np.maximum(candidates.last - candidates.first, 1)
        n_uses = self._in_all / np.maximum(price, 1e-9)
        self._prior = (PRIOR_USES * price).astype(np.float32)
        self._n_documents = (candidates.n_documents * self._in_all / np.maximum(in_lattice, 1e-9)).astype(np.float32)
        length, frequency = (np.log2(1 + size).astype(np.int32) for size in (candidates.n_atoms**2, n_uses))
        self._bucket = 2 * ((frequency * 32 + length) * 8 + candidates.miner)
        self._evidence = np.zeros((3, len(price)), np.float32)

    @property
    def share_seen(self) -> float:
        """The share of the corpus that has been in a sample."""
        return self.lattice_share * min(self._n_sampled / len(self._lattice.blocks), 1)

    def next_sample(self) -> list[int]:
        self.blocks = [(self._n_sampled + i) % len(self._lattice.blocks) for i in range(self._n_blocks)]
        self._n_sampled += self._n_blocks
        return self.blocks

    def within_sample(self, parse: Parse) -> Parse:
        """Elsewhere the parse is that of earlier rounds, with other macros."""
        visited = np.zeros_like(parse.visited)
        for at in map(self._lattice.blocks.__getitem__, self.blocks):
            visited[at] = parse.visited[at]
        return parse._replace(visited=visited)

    def extend(self, sample: Gains, live: Array, chosen: Array) -> Gains:
        latest = (self._weights(self.blocks)[live], sample.saving, sample.n_documents)
        seen, saved, n_seen = self._evidence[:, live] = MEMORY * self._evidence[:, live] + np.array(latest, np.float32)
        in_all, bucket = self._in_all[live], self._bucket[live] + chosen[live]
        expected = np.bincount(bucket, saved) / np.maximum(np.bincount(bucket, seen), 1e-9)
        unseen = np.maximum(1 - seen / np.maximum(in_all, 1e-9), 0)
        prior = self._prior[live] * unseen
        saving = in_all * (saved + prior * expected[bucket]) / np.maximum(seen + prior, 1e-9)
        # The documents where it is left uncovered. While much of it is unseen, it may be in a second one.
        n_documents = np.maximum(n_seen * in_all / np.maximum(seen, 1e-9), 2 * (unseen > 0.3))
        n_documents = np.minimum(self._n_documents[live], np.where(seen > 0, n_documents, np.inf))
        peak = saving / np.maximum(n_documents, 1)
        return Gains(saving, n_documents, peak, sample.cost / self.share, sample.dearest_cost / self.share)

    def _weights(self, blocks: list[int]) -> Array:
        """Each candidate's occurrences in those blocks, times their prices."""
        weights = np.zeros(len(self._candidates.parent))
        for at in map(self._lattice.blocks.__getitem__, blocks):
            add_weights(weights, self._candidates.deepest[at], self._lattice.price[at])
        return _with_descendants(weights, self._candidates.parent)


@compiled
def _with_descendants(weight: Array, parent: Array) -> Array:
    total = weight.copy()
    for node in range(len(parent) - 1, 0, -1):
        total[parent[node]] += total[node]
    return total
