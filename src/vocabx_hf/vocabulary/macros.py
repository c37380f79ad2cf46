"""The macros that are chosen so far, and what each candidate is expected to save on unseen text."""

from __future__ import annotations

import numpy as np

from vocabx_hf.vocabulary.choice import Budget
from vocabx_hf.vocabulary.jit import Array
from vocabx_hf.vocabulary.replay import accept
from vocabx_hf.vocabulary.survey import Survey
from vocabx_hf.vocabulary.teaching import least_gains
from vocabx_hf.vocabulary.usage import Usage, piece_usage, tempered

# A saving seen in `n` documents counts for `(n - d) / n` of itself. `d` grows with each doubling of a macro's
# length, since a long repeat is more often a copy than a habit.
_DISCOUNT, _DISCOUNT_PER_DOUBLING, _MAX_DISCOUNT = 0.9, 0.35, 1.85
# A macro of `n` documents is absent from this many of them in a replay.
_ABSENT = 1.5
# Absence is random, so the last rounds keep this share of the gain that they found.
_MEMORY = 0.6


class Macros:
    def __init__(self, survey: Survey, eligible: Array, budget: Budget) -> None:
        self._survey, self._budget, self.eligible = survey, budget, eligible
        self.estimator = survey.estimator
        """Set to None for the rounds that count the whole corpus."""
        self.chosen, self._seen = np.zeros((2, len(eligible)), bool)
        self.gains, self.n_documents = np.zeros((2, len(eligible)))
        doublings = np.log2(np.maximum(survey.candidates.n_atoms, 1), dtype=np.float32)
        self._discount = np.minimum(_DISCOUNT + _DISCOUNT_PER_DOUBLING * doublings, _MAX_DISCOUNT)
        self._least = least_gains(survey.lattice, survey.candidates, budget.min_saving)

    def replay(self, live: Array, piece_costs: Array, *, steady: bool = False, as_shipped: bool = False) -> None:
        """Bring the survey's path, `state` and the `live` candidates' gains up to date."""
        absent = 0 if as_shipped or self._budget.teachable else _ABSENT
        absence = absent / np.maximum(self.n_documents[self.chosen], 2)
        blocks = self.estimator.next_sample() if self.estimator else ()
        state = self._survey.replayer.run(live, self.chosen, piece_costs, absence, blocks)
        if self.estimator:
            self._seen[live] = state.saving > 0
            state = self.estimator.extend(state, live, self.chosen)
        self.state = state
        n = self.n_documents[live] = state.n_documents
        vouched_for = np.where(n >= self._budget.min_documents, 1 - self._discount[live] / np.maximum(n, 1), 0)
        gains = np.maximum(tempered(state.saving, state.burst, n), 0) * vouched_for
        gains[gains < self._least[live]] = 0
        self.gains[live] = (
            _MEMORY * self.gains[live] + (1 - _MEMORY) * gains if steady and absent and not blocks else gains
        )

    def leftover(self) -> Usage:
        """The use of the pieces that the macros leave, scaled up to the whole corpus."""
        survey, path = self._survey, self._survey.replayer.path
        usage = piece_usage(survey.lattice, path.visited & (path.macro == 0))
        if not survey.estimator:
            return usage
        share = survey.estimator.share_seen if self.estimator else survey.estimator.lattice_share
        return usage._replace(weight=usage.weight / share)

    def swap(self, threshold: float, rent: float, limit: int) -> None:
        """Drop the macros that no longer earn their row, and add those that gain the threshold."""
        survey, gains, path = self._survey, self.gains, self._survey.replayer.path
        wanted = np.flatnonzero(~self.chosen & (gains >= threshold))
        if self.estimator:  # The others wait for a sample that shows what they overlap.
            wanted, path = wanted[self._seen[wanted]], self.estimator.within_sample(path)
        ranked = wanted[np.argsort(-gains[wanted], kind="stable")]
        self.chosen &= gains >= max(rent, threshold / 2)
        added = accept(ranked, gains, threshold, limit, survey.candidates, path, survey.lattice.price)
        self.chosen[added] = True
        self.keep_best(limit)

    def keep_best(self, limit: int) -> None:
        held = np.flatnonzero(self.chosen)
        self.chosen[held[np.argsort(-self.gains[held], kind="stable")[limit:]]] = False

    def drop_rare(self, piece_costs: Array) -> None:
        """Which macros match does not depend on the BPE, so what this leaves stays common enough to teach."""
        while True:
            self.replay(self.chosen, piece_costs, steady=True)
            rare = self.chosen & ((self.n_documents < self._budget.min_documents) | (self.gains < self._least))
            if not (self._budget.teachable and rare.any()):
                return
            self.chosen &= ~rare
