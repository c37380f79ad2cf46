"""The macros that are chosen so far, and what each candidate is expected to save on unseen text."""

import math

import numpy as np

from vocabx_hf.corpus.documents import DocumentStore
from vocabx_hf.tokenizer.base import BaseBpe
from vocabx_hf.vocabulary.kernels import Array
from vocabx_hf.vocabulary.lattice.build import LatticeBuilder
from vocabx_hf.vocabulary.lattice.usage import Usage, damp_burstiness, pretoken_usage
from vocabx_hf.vocabulary.methods import Budget, SearchSettings
from vocabx_hf.vocabulary.methods.vocabx.candidates import mine
from vocabx_hf.vocabulary.methods.vocabx.estimator import Estimator
from vocabx_hf.vocabulary.methods.vocabx.gains import GainCounter, accept
from vocabx_hf.vocabulary.methods.vocabx.spill import SpilledBlocks

# The tree of repeats stays near one size if a repeat needs one more document for each so many bytes.
_BYTES_PER_DOCUMENT = 24 << 20
_MAX_SAMPLE_BLOCKS = 12

# A saving seen in `n` documents counts for `(n - d) / n` of itself. `d` grows with each doubling of a macro's
# length, since a long repeat is more often a copy than a habit.
_DISCOUNT = 0.9
_DISCOUNT_PER_DOUBLING = 0.35
_MAX_DISCOUNT = 1.85
# A macro of `n` documents is dropped out of this many of them while gains are counted.
_DROPOUT_DOCUMENTS = 1.5
# Dropout is random, so the last rounds keep this share of the gain that they found.
_MEMORY = 0.6


class CandidateIndex:
    """The candidates of a corpus, and the means to count their gains: exactly, from a sample, or from disk."""

    def __init__(
        self,
        documents: DocumentStore,
        builder: LatticeBuilder,
        base: BaseBpe,
        min_documents: int,
        settings: SearchSettings,
    ) -> None:
        mined = documents.head(settings.mined_bytes)
        rest = documents[len(mined) :]
        self.lattice = builder.lattice(mined)
        n_long = min(1 + mined.n_bytes // _BYTES_PER_DOCUMENT, len(mined))
        self.candidates = mine(self.lattice, max(min_documents, n_long))
        spilled = SpilledBlocks(rest, builder, self.lattice, self.candidates, base) if len(rest) else None
        self.counter = GainCounter(self.lattice, self.candidates, spilled)
        self.estimator = None
        if spilled or documents.n_bytes >= settings.sampled_from_bytes:
            n_blocks = min(math.ceil(settings.sample_share * self.counter.n_blocks), _MAX_SAMPLE_BLOCKS)
            self.estimator = Estimator(self.lattice, self.candidates, spilled, min(n_blocks, len(self.lattice.blocks)))


class Macros:
    def __init__(self, index: CandidateIndex, eligible: Array, budget: Budget) -> None:
        self._index, self._budget, self.eligible = index, budget, eligible
        self.estimator = index.estimator
        """Set to None for the rounds that count the whole corpus."""
        self.chosen, self._seen = np.zeros((2, len(eligible)), bool)
        self.gains, self.n_documents = np.zeros((2, len(eligible)))
        doublings = np.log2(np.maximum(index.candidates.n_atoms, 1), dtype=np.float32)
        self._discount = np.minimum(_DISCOUNT + _DISCOUNT_PER_DOUBLING * doublings, _MAX_DISCOUNT)

    def recount(self, live: Array, pretoken_costs: Array, *, steady: bool = False, as_shipped: bool = False) -> None:
        """Bring the parse, `state` and the `live` candidates' gains up to date."""
        n_dropped = 0 if as_shipped or self._budget.is_for_training else _DROPOUT_DOCUMENTS
        dropout = n_dropped / np.maximum(self.n_documents[self.chosen], 2)
        blocks = self.estimator.next_sample() if self.estimator else ()
        state = self._index.counter.run(live, self.chosen, pretoken_costs, dropout, blocks)
        if self.estimator:
            self._seen[live] = state.saving > 0
            state = self.estimator.extend(state, live, self.chosen)
        self.state = state
        n = self.n_documents[live] = state.n_documents
        reliability = np.where(n >= self._budget.min_examples, 1 - self._discount[live] / np.maximum(n, 1), 0)
        gains = np.maximum(damp_burstiness(state.saving, state.peak, n), 0) * reliability
        if steady and n_dropped and not blocks:
            gains = _MEMORY * self.gains[live] + (1 - _MEMORY) * gains
        self.gains[live] = gains

    @property
    def uncovered(self) -> Array:
        """A mask of the positions at which the tokenizer takes a step of the base."""
        parse = self._index.counter.parse
        return parse.visited & (parse.macro == 0)

    def hashes(self) -> Array:
        return self._index.candidates.hash[self.chosen]

    def texts(self) -> list[str]:
        candidates = self._index.candidates
        starts = candidates.positions[candidates.first[self.chosen]].tolist()
        return list(map(self._index.lattice.text, starts, candidates.n_atoms[self.chosen].tolist()))

    def leftover(self) -> Usage:
        """The use of the pre-tokens that the macros leave, scaled up to the whole corpus."""
        index = self._index
        usage = pretoken_usage(index.lattice, self.uncovered)
        if not index.estimator:
            return usage
        share = index.estimator.share_seen if self.estimator else index.estimator.lattice_share
        return usage._replace(weight=usage.weight / share)

    def update_selection(self, threshold: float, admission: float, limit: int) -> None:
        """Drop the macros that no longer pay, and add those that gain the threshold."""
        index, gains, parse = self._index, self.gains, self._index.counter.parse
        wanted = np.flatnonzero(~self.chosen & (gains >= threshold))
        if self.estimator:  # The others wait for a sample that shows what they overlap.
            wanted, parse = wanted[self._seen[wanted]], self.estimator.within_sample(parse)
        ranked = wanted[np.argsort(-gains[wanted], kind="stable")]
        self.chosen &= gains >= max(admission, threshold / 2)
        added = accept(ranked, gains, threshold, limit, index.candidates, parse, index.lattice.price)
        self.chosen[added] = True
        self.keep_best(limit)

    def keep_best(self, limit: int) -> None:
        held = np.flatnonzero(self.chosen)
        self.chosen[held[np.argsort(-self.gains[held], kind="stable")[limit:]]] = False

    def drop_rare(self, pretoken_costs: Array) -> None:
        """Which macros match does not depend on the BPE, so what this leaves stays common enough to train."""
        while True:
            self.recount(self.chosen, pretoken_costs, steady=True)
            rare = self.chosen & (self.n_documents < self._budget.min_examples)
            if not (self._budget.is_for_training and rare.any()):
                return
            self.chosen &= ~rare
