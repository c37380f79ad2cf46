"""Share the rows out among macros, subwords and the base's tokens, by what each saves after the others.

A threshold falls round by round. Each round replays the tokenizer, drops the macros that no longer earn their
row, and adds those that gain the threshold. It stops falling at the *rent*: the value of the weakest token that
fits under the ceiling. A few more rounds at that level swap weak tokens for better ones.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vocabx_hf.progress import bar
from vocabx_hf.vocabulary.base import Base
from vocabx_hf.vocabulary.bpe import Strings
from vocabx_hf.vocabulary.choice import Budget, Choice, NewToken, aligned
from vocabx_hf.vocabulary.copying import Copying
from vocabx_hf.vocabulary.hashing import hash_strings
from vocabx_hf.vocabulary.jit import Array
from vocabx_hf.vocabulary.macros import Macros
from vocabx_hf.vocabulary.merging import Merges, Rule, learn_merges
from vocabx_hf.vocabulary.miners import MINERS, harmless
from vocabx_hf.vocabulary.pruning import Ancestry, token_usage
from vocabx_hf.vocabulary.survey import Survey
from vocabx_hf.vocabulary.teaching import are_numbers, lessons_per_cost, writes_free_text
from vocabx_hf.vocabulary.traits import traits_of
from vocabx_hf.vocabulary.unspaced import Unspaced
from vocabx_hf.vocabulary.usage import Usage, base_path, piece_usage, protected_steps

_FALL = 0.7
_N_SWAP_ROUNDS = 8
_ROUNDS_PER_RELEARN = 3
# Gains mostly fall, so a candidate below this share of the threshold is not recounted, except in these swap rounds.
_LIVE, _FULL_RECOUNTS = 0.5, (1, 3)
_MAX_RETRIES = 8
# Nothing that saves less than this share of a token is worth a row, however many are free.
_LEAST_GAIN = 0.1
_SUBWORD_DISCOUNT = 0.8


class Selector:
    def __init__(
        self,
        survey: Survey,
        base: Base,
        ancestry: Ancestry,
        decisions: set[str],
        budget: Budget,
        unspaced: Unspaced | None,
    ) -> None:
        budget = budget if writes_free_text(survey.lattice) else replace(budget, min_saving=0)
        self.survey, self.base, self.ancestry, self.budget, self.unspaced = survey, base, ancestry, budget, unspaced
        lattice, candidates = survey.lattice, survey.candidates
        self._least_price = float(lattice.price.min(where=lattice.price > 0, initial=lattice.price.max(initial=1)))
        self._n_rows = budget.n_rows - budget.n_rows_set_aside
        self._n_free = self._n_rows - int(ancestry.required.sum())
        self._copying = Copying(base, ancestry.usable) if budget.copies else None
        self.traits = traits_of(base.tokens, base.byte_level)
        spelt = [base.spell(piece) for piece in lattice.pieces]
        self.pieces = Strings(base, spelt)
        self.whole = np.array([base.index.get(piece, -1) for piece in spelt], np.int32)
        self.is_decision = np.array([piece in decisions for piece in lattice.pieces], bool)
        self.unpruned, _ = self.pieces.encode(ancestry.usable, self.whole)
        self.piece_costs = np.where(self.is_decision, 1, np.diff(self.unpruned.starts))
        self.taken = np.unique(np.concatenate((self.traits.hash, hash_strings([d.encode() for d in decisions])[0])))

        on_grid = base_path(lattice.step, lattice.steps.stride)
        nearest = np.minimum(np.searchsorted(self.taken, candidates.hash), len(self.taken) - 1)
        eligible = self.taken[nearest] != candidates.hash
        if unspaced:
            eligible |= np.isin(candidates.hash, self.traits.hash[unspaced.words])
        eligible &= np.array([miner in survey.effort.miners for miner in MINERS])[candidates.miner]
        eligible[0] = False
        if budget.teachable or lattice.marks.any():
            eligible &= harmless(candidates, lattice.marks, on_grid, budget.teachable)
        self.frozen = self.is_decision | (piece_usage(lattice, protected_steps(lattice.marks, on_grid)).n_documents > 0)
        self.n_documents_at_start = ancestry.usage(self.unpruned, piece_usage(lattice, on_grid))[1]
        self._lessons_per_cost = np.zeros(len(spelt))
        if budget.min_saving:
            self.frozen |= are_numbers(lattice.pieces)
            self._lessons_per_cost = lessons_per_cost(lattice, on_grid)

        self.macros = Macros(survey, eligible, budget)
        self.macros.replay(eligible, self.piece_costs)
        self.cost_before = self.macros.state.cost
        self.values, self.kept = self._base_values(self.macros.leftover()), ancestry.usable
        self.subword_gains = np.zeros(0)

    def select(self) -> Choice:
        with bar("Choosing tokens", 1) as show:
            top = threshold = max(self.macros.gains.max(), self.macros.leftover().weight.max(initial=0), 1e-6)
            n_rounds = n_swap_rounds = 0
            while n_swap_rounds < _N_SWAP_ROUNDS:
                rent = self._rent()
                threshold = rent if n_swap_rounds else max(threshold * _FALL, rent)
                n_rounds, n_swap_rounds = n_rounds + 1, n_swap_rounds + (threshold == rent)
                self.macros.swap(threshold, rent, min(self.budget.max_macros, self._n_free))
                self._recount(max(threshold * _FALL, rent), n_swap_rounds)
                if n_swap_rounds % 2 if n_swap_rounds else n_rounds % _ROUNDS_PER_RELEARN == 0:
                    self._refit_bpe(threshold)
                show(0.9 * math.log(max(top / threshold, 1)) / math.log(max(top / rent, 2)))
            return self._settle()

    def _recount(self, threshold: float, n_swap_rounds: int) -> None:
        """Prepare a round at this threshold. The swap rounds, and those that a sample cannot judge, count all."""
        macros, least = self.macros, self.survey.effort.min_sample_gain * self._least_price
        in_full = n_swap_rounds in _FULL_RECOUNTS or bool(n_swap_rounds and macros.estimator)
        if macros.estimator and least and (n_swap_rounds or threshold * macros.estimator.share < least):
            macros.estimator, in_full = None, True
        live = macros.eligible if in_full else macros.chosen | (macros.gains >= threshold * _LIVE)
        macros.replay(live, self.piece_costs, steady=n_swap_rounds > 1)

    def _base_values(self, usage: Usage) -> Array:
        return self.ancestry.values(
            *self.ancestry.usage(self.unpruned, usage), self.n_documents_at_start, self._least_price, self._copying
        )

    def _rent(self) -> float:
        """The least that a new token must gain to hold a row."""
        return max(self._row_value(), self._least_price * _LEAST_GAIN)

    def _row_value(self) -> float:
        """The value of the weakest token under the ceiling, or what a row of the head costs if that is more."""
        held = np.concatenate((self.values, self.subword_gains, self.macros.gains[self.macros.chosen]))
        n_over = len(held) - self._n_rows
        weakest = float(np.partition(held, n_over)[n_over]) if n_over > 0 else 0
        # The dearest field is the one that is generated, and plain text has only one.
        row_cost = self.budget.row_share * self.macros.state.dearest_cost
        # Where only required tokens fit, the weakest is infinite; nothing can save more than all there is.
        return min(max(weakest, row_cost), 2 * self.cost_before + 1)

    def _refit_bpe(self, threshold: float) -> None:
        """Prune the base and learn the subwords afresh, for the text that the macros now leave."""
        usage = self.macros.leftover()
        self.values = self._base_values(usage)
        row_value = self._row_value()
        self.kept = self.ancestry.usable & (self.values >= row_value)
        self._set_subwords(self._learn_subwords(usage, max(threshold, row_value), self.budget.max_subwords))

    def _learn_subwords(self, usage: Usage, threshold: float, limit: int, barred: Sequence[Array] = ()) -> Merges:
        """Merges that go on from where the base's stop. A word seen once may come again, but cannot be taught."""
        taken = np.concatenate((self.taken, self.survey.candidates.hash[self.macros.chosen], *barred))
        min_documents = self.budget.min_documents if self.budget.teachable else 1
        rule = Rule(limit, threshold, min_documents, _SUBWORD_DISCOUNT, self.budget.min_saving)
        pieces, _ = self.pieces.encode(self.kept, self.whole)
        frozen, lessons = np.repeat(self.frozen, np.diff(pieces.starts)), self._lessons_per_cost * usage.weight
        return learn_merges(pieces, usage, frozen, self.traits, taken, rule, lessons=lessons)

    def _set_subwords(self, subwords: Merges) -> None:
        self.subword_gains = subwords.gains
        self.piece_costs = np.where(self.is_decision, 1, np.diff(subwords.segmentation.starts))

    def _settle(self) -> Choice:
        """Fit the ceiling exactly, and take back the rows of tokens that the final encoding uses too little."""
        macros, rent = self.macros, self._rent()
        macros.chosen &= macros.gains >= rent
        macros.keep_best(self._n_free)
        macros.drop_rare(self.piece_costs)
        usage = macros.leftover()
        self.values = self._base_values(usage)
        n_subwords = min(int((self.subword_gains >= rent).sum()), self._n_free - int(macros.chosen.sum()))
        self._fill(n_subwords, rent)
        self._set_subwords(subwords := self._teachable_subwords(usage, rent, n_subwords))
        self._fill(len(subwords.gains), rent)
        gains = macros.gains[macros.chosen]
        macros.replay(macros.chosen, self.piece_costs, as_shipped=True)
        return self._choice(subwords, gains)

    def _fill(self, n_subwords: int, rent: float) -> None:
        """Give the base's best tokens the rows that are left."""
        # Runs of spaces can divide one text into atoms in two ways, and so make two candidates of it.
        macros = np.unique(self.survey.candidates.hash[self.macros.chosen])
        are_macros = np.isin(self.traits.hash, macros)
        n_macros = len(macros) - int(are_macros.sum())
        n_others = n_macros + n_subwords + self.budget.n_rows_set_aside
        self.values[are_macros] = np.inf
        n_wanted = (self.values >= rent if self.budget.row_share else self.ancestry.usable).sum()
        n_rows = min(self.budget.n_rows, n_others + int(n_wanted))
        n_rows = aligned(n_rows, n_others + int(np.isposinf(self.values).sum()))
        self.kept = self.ancestry.best(self.values, n_rows - n_others)

    def _teachable_subwords(self, usage: Usage, rent: float, limit: int) -> Merges:
        """Subwords that each stand in enough documents once all have been applied, if the preset asks for that."""
        barred: list[Array] = []
        for attempt in range(limit + _MAX_RETRIES + 1):
            subwords = self._learn_subwords(usage, rent, limit, barred)
            if not self.budget.teachable:
                break
            n_base = len(self.base.tokens)
            n_documents = token_usage(subwords.segmentation, usage, n_base + len(subwords.gains))[1]
            rare = np.flatnonzero(n_documents[n_base:] < self.budget.min_documents)
            if not len(rare):
                break
            if attempt < _MAX_RETRIES:
                barred.append(subwords.hashes[rare])
            else:
                limit = int(rare[0])
        return subwords

    def _choice(self, subwords: Merges, gains: Array) -> Choice:
        base, lattice, candidates = self.base, self.survey.lattice, self.survey.candidates
        path, steps, merges = self.survey.replayer.path, lattice.steps, subwords.spelt(base.tokens)
        n_steps = np.bincount(lattice.step[path.visited & (path.macro == 0)], minlength=len(steps.stride))
        n_pieces = np.bincount(steps.pieces, np.repeat(n_steps, np.diff(steps.starts)), len(lattice.pieces))
        uses = subwords.segmentation.uses(n_pieces, len(base.tokens) + len(merges))[len(base.tokens) :].tolist()
        new_tokens = [
            NewToken(left + right, "subword", n_uses, gain)
            for (left, right), n_uses, gain in zip(merges, uses, subwords.gains.tolist(), strict=True)
        ]
        held = np.flatnonzero(self.macros.chosen)
        starts = candidates.positions[candidates.first[held]].tolist()
        macros = list(map(lattice.text, starts, candidates.n_atoms[held].tolist()))
        uses = np.bincount(path.macro[path.visited], minlength=len(candidates.parent))[held].tolist()
        kinds = [MINERS[miner] for miner in candidates.miner[held].tolist()]
        new_tokens += map(NewToken, map(base.spell, macros), kinds, uses, gains.tolist())

        values = np.concatenate((self.values[self.kept & np.isfinite(self.values)], subwords.gains, gains))
        tokens, base_merges = base.pruned(self.kept)
        if not (self.budget.teachable or self.frozen.any()):
            merges += _shortcuts(new_tokens, tokens, set(merges))
        choice = Choice(
            tokens + [new.token for new in new_tokens], base_merges + merges, new_tokens, macros,
            row_values=values / (self.cost_before or 1), cost_after=self.macros.state.cost,
        )  # fmt: skip
        return (
            self.unspaced.complete(choice, self.kept & ~np.isin(self.traits.hash, candidates.hash))
            if self.unspaced
            else choice
        )


def _shortcuts(new_tokens: list[NewToken], kept: list[str], merges: set[tuple[str, str]]) -> list[tuple[str, str]]:
    """Every other way to join two tokens into a new word. These take no row, and find it inside longer words."""
    held = set(kept)
    words = [new.token for new in new_tokens if new.kind in ("word", "subword") and new.token not in held]
    held.update(words)
    pairs = ((word[:at], word[at:]) for word in dict.fromkeys(words) for at in range(1, len(word)))
    return [pair for pair in pairs if held.issuperset(pair) and pair not in merges]
