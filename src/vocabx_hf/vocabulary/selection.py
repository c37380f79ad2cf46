"""Share the rows out among macros, subwords and the base's tokens, by what each saves after the others.

A threshold falls round by round. Each round replays the tokenizer, drops the macros that no longer earn their
row, and adds those that gain the threshold. It stops falling at the *rent*: the value of the weakest token that
fits under the ceiling. A few more rounds at that level swap weak tokens for better ones.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vocabx_hf.progress import bar
from vocabx_hf.vocabulary.base import Base
from vocabx_hf.vocabulary.bpe import Strings
from vocabx_hf.vocabulary.hashing import hash_strings
from vocabx_hf.vocabulary.jit import Array
from vocabx_hf.vocabulary.lattice import COPIED, HOLDS_WALL, WALL, Lattice, gather
from vocabx_hf.vocabulary.miners import MINERS, harmless, mine
from vocabx_hf.vocabulary.pruning import Ancestry, token_usage
from vocabx_hf.vocabulary.replay import Replay, Usage, accept, piece_usage, replay
from vocabx_hf.vocabulary.subwords import Subwords, learn_subwords, traits_of

_FALL = 0.7
_N_SWAP_ROUNDS = 6
_ROUNDS_PER_RELEARN = 3
_MAX_RETRIES = 8
# More than one, since the best of very many candidates were partly lucky.
_DOCUMENTS_DISCOUNTED = 1.5
_ROW_MULTIPLE = 64


@dataclass(frozen=True)
class Budget:
    n_rows: int
    """The ceiling on all rows."""
    n_rows_set_aside: int
    """Rows that are given out elsewhere: added tokens and decisions."""
    max_macros: int
    max_subwords: int
    min_documents: int
    teachable: bool
    """Whether macros must follow the base's pieces, and subwords be common in the final encoding."""
    row_share: float = 0
    """If not 0, a row must save this share of the cost of all the generated text."""
    miners: tuple[str, ...] = MINERS


@dataclass(frozen=True)
class NewToken:
    token: str
    """In the base's spelling."""
    kind: str
    uses: int
    gain: float


@dataclass(frozen=True)
class Selection:
    kept: Array
    """A mask over the base's tokens."""
    kept_values: Array
    merges: list[tuple[str, str]]
    subwords: list[NewToken]
    macros: dict[str, NewToken]
    """By their text."""
    cost_before: float
    cost_after: float


def aligned(n_rows: int, n_needed: int) -> int:
    """Round down to the multiple of rows that matrix kernels like, unless that would leave no room to choose."""
    rounded = n_rows - n_rows % _ROW_MULTIPLE
    return rounded if rounded >= n_needed + _ROW_MULTIPLE else n_rows


class Selector:
    def __init__(self, lattice: Lattice, base: Base, ancestry: Ancestry, decisions: set[str], budget: Budget) -> None:
        self.lattice, self.base, self.ancestry, self.budget = lattice, base, ancestry, budget
        self._least_price = float(lattice.price.min(where=lattice.price > 0, initial=lattice.price.max(initial=1)))
        self.traits = traits_of(base)
        spelt = [base.spell(piece) for piece in lattice.pieces]
        self.pieces = Strings(base, spelt)
        self.whole = np.array([base.index.get(piece, -1) for piece in spelt], np.int32)
        self.is_decision = np.array([piece in decisions for piece in lattice.pieces], bool)
        self.unpruned, _ = self.pieces.encode(ancestry.usable, self.whole)
        self.piece_costs = np.where(self.is_decision, 1, np.diff(self.unpruned.starts))
        self.taken = np.unique(np.concatenate((self.traits.hash, hash_strings([d.encode() for d in decisions])[0])))

        self.candidates = mine(lattice, budget.min_documents)
        self.chosen = np.zeros(len(self.candidates.parent), bool)
        self.state = self._replay()
        self.cost_before = float(self.state.remaining[0])
        self.eligible = ~np.isin(self.candidates.hash, self.taken)
        self.eligible &= np.isin(self.candidates.miner, [MINERS.index(miner) for miner in budget.miners])
        self.eligible[0] = False
        if budget.teachable or lattice.marks.any():
            self.eligible &= harmless(self.candidates, lattice.marks, self.state.visited, budget.teachable)
        self.frozen = self.is_decision | (piece_usage(lattice, self._protected_steps()).n_documents > 0)

        self.n_documents_at_start = ancestry.usage(self.unpruned, self._usage())[1]
        self.values = self._base_values(self._usage())
        self.kept = ancestry.usable
        self.subwords = self._learn_subwords(self._usage(), math.inf, 0)

    def select(self) -> Selection:
        with bar("Choosing tokens", 1) as show:
            top = threshold = max(self._gains().max(), self._usage().weight.max(initial=0), 1e-6)
            n_rounds = n_swap_rounds = 0
            while n_swap_rounds < _N_SWAP_ROUNDS:
                gains = self._gains()
                rent = self._rent(gains)
                threshold = max(threshold * _FALL, rent)
                n_swap_rounds += threshold == rent
                self._swap_macros(gains, threshold, rent)
                n_rounds += 1
                self.state = self._replay()
                if n_rounds % _ROUNDS_PER_RELEARN == 0 or threshold == rent:
                    self._refit_bpe(threshold)
                show(0.9 * math.log(max(top / threshold, 1)) / math.log(max(top / rent, 2)))
            return self._settle()

    def _replay(self) -> Replay:
        return replay(self.lattice, self.candidates, self.chosen, self.piece_costs)

    def _usage(self) -> Usage:
        return piece_usage(self.lattice, self.state.visited & (self.state.longest == 0))

    def _protected_steps(self) -> Array:
        """The base's steps that lie in a copied value or cross an answer's edge."""
        marks, at = self.lattice.marks, np.flatnonzero(self.state.visited)
        holder = at[np.searchsorted(at, np.flatnonzero(marks & (WALL | HOLDS_WALL)), side="right") - 1]
        crosses = (marks[holder] & (WALL | HOLDS_WALL)) != WALL
        protected = self.state.visited & ((marks & COPIED) > 0)
        protected[holder[crosses]] = True
        return protected

    def _gains(self) -> Array:
        """What each macro is expected to save on unseen text, which is less the fewer documents vouch for it."""
        state = self.state
        n = np.maximum(state.n_documents, 1)
        gains = state.saving * (n - _DOCUMENTS_DISCOUNTED) / n
        return np.where(self.eligible & (state.n_documents >= self.budget.min_documents) & (state.saving > 0), gains, 0)

    def _base_values(self, usage: Usage) -> Array:
        return self.ancestry.values(
            *self.ancestry.usage(self.unpruned, usage), self.n_documents_at_start, self._least_price
        )

    @property
    def _n_rows(self) -> int:
        return self.budget.n_rows - self.budget.n_rows_set_aside

    def _rent(self, gains: Array) -> float:
        """The least that a new token must gain to hold a row."""
        # Nothing that saves less than half a token is worth teaching, however many rows are free.
        return max(self._row_value(gains), self._least_price / 2)

    def _row_value(self, gains: Array) -> float:
        """The value of the weakest token under the ceiling, or what a row of the head costs if that is more."""
        held = np.concatenate((self.values, self.subwords.gains, gains[self.chosen]))
        n_over = len(held) - self._n_rows
        weakest = float(np.partition(held, n_over)[n_over]) if n_over > 0 else 0
        # Where only required tokens fit, the weakest is infinite; nothing can save more than all there is.
        return min(max(weakest, self._row_cost()), 2 * self.cost_before + 1)

    def _row_cost(self) -> float:
        if not self.budget.row_share:
            return 0
        # The dearest field is the one that is generated, and plain text has only one.
        price, remaining = self.lattice.price, self.state.remaining
        at = np.flatnonzero(self.state.visited)
        costs = -np.diff(remaining[np.append(at, len(price))])
        return self.budget.row_share * float(costs[price[at] == price.max(initial=0)].sum())

    def _swap_macros(self, gains: Array, threshold: float, rent: float) -> None:
        wanted = np.flatnonzero(~self.chosen & (gains >= threshold))
        ranked = wanted[np.argsort(-gains[wanted], kind="stable")]
        self.chosen &= gains >= max(rent, threshold / 2)
        limit = min(self.budget.max_macros, self._n_rows - int(self.ancestry.required.sum()))
        added = accept(ranked, gains, threshold, limit, self.candidates, self.state, self.lattice.price)
        self.chosen[added] = True
        self._keep_best_macros(gains, limit)

    def _keep_best_macros(self, gains: Array, limit: int) -> None:
        held = np.flatnonzero(self.chosen)
        self.chosen[held[np.argsort(-gains[held], kind="stable")[limit:]]] = False

    def _refit_bpe(self, threshold: float) -> None:
        """Prune the base and learn the subwords afresh, for the text that the macros now leave."""
        usage = self._usage()
        self.values = self._base_values(usage)
        row_value = self._row_value(self._gains())
        self.kept = self.ancestry.usable & (self.values >= row_value)
        self._set_subwords(self._learn_subwords(usage, max(threshold, row_value), self.budget.max_subwords))

    def _learn_subwords(self, usage: Usage, threshold: float, limit: int, barred: Sequence[Array] = ()) -> Subwords:
        taken = np.concatenate((self.taken, self.candidates.hash[self.chosen], *barred))
        return learn_subwords(
            self.pieces.encode(self.kept, self.whole)[0], usage, self.frozen, self.traits, np.sort(taken),
            threshold=threshold, limit=limit, min_documents=self.budget.min_documents,
        )  # fmt: skip

    def _set_subwords(self, subwords: Subwords) -> None:
        self.subwords = subwords
        self.piece_costs = np.where(self.is_decision, 1, np.diff(subwords.segmentation.starts))

    def _settle(self) -> Selection:
        """Fit the ceiling exactly, and take back the rows of tokens that the final encoding uses too little."""
        gains = self._gains()
        rent = self._rent(gains)
        n_free = self._n_rows - int(self.ancestry.required.sum())
        self.chosen &= gains >= rent
        self._keep_best_macros(gains, n_free)
        self._drop_rare_macros()
        usage = self._usage()
        self.values = self._base_values(usage)
        n_subwords = min(int((self.subwords.gains >= rent).sum()), n_free - int(self.chosen.sum()))
        self._fill(n_subwords, rent)
        self._set_subwords(self._teachable_subwords(usage, rent, n_subwords))
        self._fill(len(self.subwords.gains), rent)
        self.state = self._replay()
        return self._selection()

    def _drop_rare_macros(self) -> None:
        """Which macros match does not depend on the BPE, so what this leaves stays common enough."""
        while True:
            self.state = self._replay()
            rare = self.chosen & (self.state.n_documents < self.budget.min_documents)
            if not rare.any():
                return
            self.chosen &= ~rare

    def _fill(self, n_subwords: int, rent: float) -> None:
        """Give the base's best tokens the rows that are left."""
        # Runs of spaces can divide one text into atoms in two ways, and so make two candidates of it.
        n_others = len(np.unique(self.candidates.hash[self.chosen])) + n_subwords + self.budget.n_rows_set_aside
        n_wanted = (self.values >= rent if self.budget.row_share else self.ancestry.usable).sum()
        n_rows = min(self.budget.n_rows, n_others + int(n_wanted))
        n_rows = aligned(n_rows, n_others + int(self.ancestry.required.sum()))
        self.kept = self.ancestry.best(self.values, n_rows - n_others)

    def _teachable_subwords(self, usage: Usage, rent: float, limit: int) -> Subwords:
        """Subwords that each stand in enough documents once all have been applied, if the preset asks for that."""
        barred: list[Array] = []
        for attempt in range(limit + _MAX_RETRIES + 1):
            subwords = self._learn_subwords(usage, rent, limit, barred)
            if not self.budget.teachable:
                break
            n_base = len(self.base.tokens)
            no_parents = np.zeros((n_base + len(subwords.gains), 2), np.int32)
            n_documents = token_usage(subwords.segmentation, usage, no_parents, np.zeros(0, np.int64))[1]
            rare = np.flatnonzero(n_documents[n_base:] < self.budget.min_documents)
            if not len(rare):
                break
            if attempt < _MAX_RETRIES:
                barred.append(subwords.hashes[rare])
            else:
                limit = int(rare[0])
        return subwords

    def _selection(self) -> Selection:
        names = list(self.base.tokens)
        state, segmentation = self.state, self.subwords.segmentation
        steps = self.lattice.step[state.visited & (state.longest == 0)]
        pieces = self.lattice.step_pieces[gather(self.lattice.step_starts, steps)]
        tokens = segmentation.tokens[gather(segmentation.starts, pieces)]
        token_uses = np.bincount(tokens, minlength=len(names) + len(self.subwords.gains))
        macro_uses = np.bincount(state.longest[state.visited], minlength=len(self.chosen))
        merges, subwords = [], []
        for (left, right), gain in zip(self.subwords.pairs.tolist(), self.subwords.gains.tolist(), strict=True):
            merges.append((names[left], names[right]))
            names.append(names[left] + names[right])
            subwords.append(NewToken(names[-1], "subword", int(token_uses[len(names) - 1]), gain))
        gains, candidates, macros = self._gains(), self.candidates, {}
        for node in np.flatnonzero(self.chosen):
            text = self.lattice.text(candidates.positions[candidates.first[node]], candidates.n_atoms[node])
            macros[text] = NewToken(
                self.base.spell(text),
                MINERS[candidates.miner[node]],
                int(macro_uses[node]),
                float(gains[node]),
            )
        cost_after = float(self.state.remaining[0])
        return Selection(self.kept, self.values[self.kept], merges, subwords, macros, self.cost_before, cost_after)
