"""Divide the vocabulary among macros, subwords and the base's tokens, by what each saves after the others.

A threshold falls round by round. Each round recounts the gains, drops the macros that no longer pay, and adds those
that gain the threshold. It stops falling at the admission threshold: the value of the weakest token that fits in the
vocabulary. A few more rounds at that level swap weak tokens for better ones.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from vocabx_hf.progress import bar
from vocabx_hf.tokenizer.loading import untruncated
from vocabx_hf.vocabulary.bpe.encode import Strings
from vocabx_hf.vocabulary.bpe.prior import Copying, UnseenPrior
from vocabx_hf.vocabulary.bpe.train import MergeLimits, Merges, describe_tokens, learn_merges
from vocabx_hf.vocabulary.kernels import Array, hash_strings
from vocabx_hf.vocabulary.lattice.usage import Usage, base_path, n_documents_of_tokens, pretoken_usage
from vocabx_hf.vocabulary.methods import MINERS, SIZE_MULTIPLE, MethodInput, NewToken, Selection, aligned
from vocabx_hf.vocabulary.methods.vocabx.macros import CandidateIndex, Macros
from vocabx_hf.vocabulary.methods.vocabx.policy import apply_policy
from vocabx_hf.vocabulary.methods.vocabx.repeats import Repeats
from vocabx_hf.vocabulary.methods.vocabx.tails import opening_tails
from vocabx_hf.vocabulary.methods.vocabx.unspaced import Unspaced

_FALL = 0.7
_N_SWAP_ROUNDS = 8
_ROUNDS_PER_RELEARN = 3
# Gains mostly fall, so a candidate below this share of the threshold is not recounted, except in these swap rounds.
_LIVE, _FULL_RECOUNTS = 0.5, (1, 3)
_MAX_RETRIES = 8
# Decisions recur, so this much text shows nearly all of them, in about a second.
_BASE_SPLIT_BYTES = 2 << 20
# Nothing that saves less than this share of a token is admitted, however much room there is.
_LEAST_GAIN = 0.1
# A token that saves this share of an average answer, over all the examples, is worth learning. Short answers have few
# places to go wrong: tokens that cost a grader's comments two points of chrF cost one-line replies none.
_SHARE_OF_AN_ANSWER = 0.4
_SUBWORD_DISCOUNT = 0.8
# What pruning may lose by default: this share of the generated text's cost, or this share of what is saved there.
_MAX_LOSS, _MAX_LOSS_OF_SAVING = 0.001, 0.2


class Selector:
    def __init__(self, index: CandidateIndex, given: MethodInput, unspaced: Unspaced | None) -> None:
        base, merge_tree, decisions, budget = given.base, given.merge_tree, given.decisions, given.budget
        self._splits_words = not budget.is_for_training
        self.index, self.base, self.merge_tree, self.budget, self.unspaced = index, base, merge_tree, budget, unspaced
        lattice, candidates = index.lattice, index.candidates
        self._least_price = float(lattice.price.min(where=lattice.price > 0, initial=lattice.price.max(initial=1)))
        self._vocab_size, self._n_free = given.vocab_size, given.n_free
        self._copying = Copying(base, merge_tree.usable) if budget.copies else None
        self._prior = UnseenPrior(base, self._copying, by_script=budget.is_for_training)
        self.token_bytes = describe_tokens(base.tokens, base.byte_level)
        token_strings = [base.to_token_string(pretoken) for pretoken in lattice.pretokens]
        self.pretokens = Strings(base, token_strings)
        self.whole = np.array([base.index.get(pretoken, -1) for pretoken in token_strings], np.int32)
        self.is_decision = np.array([pretoken in decisions for pretoken in lattice.pretokens], bool)
        self.unpruned, _ = self.pretokens.encode(merge_tree.usable, self.whole)
        self.pretoken_costs = np.where(self.is_decision, 1, np.diff(self.unpruned.starts))
        self.taken = np.unique(
            np.concatenate((self.token_bytes.hash, hash_strings([d.encode() for d in decisions])[0]))
        )

        on_pretoken = base_path(lattice.step, lattice.steps.stride)
        nearest = np.minimum(np.searchsorted(self.taken, candidates.hash), len(self.taken) - 1)
        eligible = self.taken[nearest] != candidates.hash
        if unspaced:
            eligible |= np.isin(candidates.hash, self.token_bytes.hash[unspaced.words])
        eligible &= np.array([miner in index.settings.miners for miner in MINERS])[candidates.miner]
        eligible[0] = False
        vetoed, vetoed_positions = apply_policy(Repeats(lattice, candidates, on_pretoken), given.config, given.barred)
        eligible &= ~vetoed
        self.frozen = self.is_decision | (pretoken_usage(lattice, on_pretoken & vetoed_positions).n_documents > 0)
        if given.barred:
            self.frozen |= np.array([any(text in word for text in given.barred) for word in lattice.pretokens], bool)

        _, self.n_documents_at_start = merge_tree.usage(self.unpruned, pretoken_usage(lattice, on_pretoken))
        self.macros = Macros(index, eligible, budget)
        self.macros.recount(eligible, self.pretoken_costs)
        self.cost_before, self._generated_before = self.macros.state.cost, self.macros.state.dearest_cost
        self._min_gain = self._gain_worth_learning(len(given.documents))
        self._n_base_needed = 0
        self._in_base_split = _tokens_in_base_split(given)
        self.values, self.kept = self._base_values(self.macros.leftover()), merge_tree.usable
        self.subword_gains = np.zeros(0)
        self._given, self._tails = given, list[str]()

    def _gain_worth_learning(self, n_examples: int) -> float:
        # In a small corpus a token cannot save much, yet one that most examples use is easily learnt.
        n_tokens = min(self.budget.min_saving, n_examples / 2)
        token_price = float(self.index.lattice.price.max(initial=0))
        return min(n_tokens * token_price, _SHARE_OF_AN_ANSWER * self._generated_before / max(n_examples, 1))

    def run_rounds(self) -> None:
        with bar("Choosing tokens", 1) as show:
            top = threshold = max(self.macros.gains.max(), self.macros.leftover().weight.max(initial=0), 1e-6)
            n_rounds = n_swap_rounds = 0
            while n_swap_rounds < _N_SWAP_ROUNDS:
                admission = self._admission_threshold()
                threshold = admission if n_swap_rounds else max(threshold * _FALL, admission)
                n_rounds, n_swap_rounds = n_rounds + 1, n_swap_rounds + (threshold == admission)
                limit = min(self.budget.max_macros, self._n_free)
                self.macros.update_selection(max(threshold, self._min_gain), admission, limit)
                self._recount(max(threshold * _FALL, admission), n_swap_rounds)
                if n_swap_rounds > 0:
                    should_refit = n_swap_rounds % 2 == 1
                else:
                    should_refit = n_rounds % _ROUNDS_PER_RELEARN == 0
                if should_refit:
                    self._refit_bpe(threshold)
                show(0.9 * math.log(max(top / threshold, 1)) / math.log(max(top / admission, 2)))

    def _recount(self, threshold: float, n_swap_rounds: int) -> None:
        """Prepare a round at this threshold. The swap rounds, and those that a sample cannot judge, count all."""
        macros, least = self.macros, self.index.settings.min_sample_gain * self._least_price
        in_full = n_swap_rounds in _FULL_RECOUNTS or bool(n_swap_rounds and macros.estimator)
        if macros.estimator and least and (n_swap_rounds or threshold * macros.estimator.share < least):
            macros.estimator, in_full = None, True
        live = macros.eligible if in_full else macros.chosen | (macros.gains >= threshold * _LIVE)
        macros.recount(live, self.pretoken_costs, steady=n_swap_rounds > 1)

    def _base_values(self, usage: Usage) -> Array:
        return self.merge_tree.values(
            *self.merge_tree.usage(self.unpruned, usage),
            self.n_documents_at_start,
            self._least_price,
            self._prior,
            self._copying,
        )

    def _admission_threshold(self) -> float:
        """The least that a new token must gain to be admitted."""
        return max(self._marginal_value(), self._least_price * _LEAST_GAIN)

    def _marginal_value(self) -> float:
        """The value of the weakest token that fits, or what a row of the head costs if that is more."""
        held = np.concatenate((self.values, self.subword_gains, self.macros.gains[self.macros.chosen]))
        n_over = len(held) - self._vocab_size
        weakest = float(np.partition(held, n_over)[n_over]) if n_over > 0 else 0
        # The dearest role is the one that is generated, and plain text has only one.
        row_cost = self.budget.row_share * self.macros.state.dearest_cost
        # Where only required tokens fit, the weakest is infinite; nothing can save more than all there is.
        return min(max(weakest, row_cost), 2 * self.cost_before + 1)

    def _refit_bpe(self, threshold: float) -> None:
        """Prune the base and learn the subwords afresh, for the text that the macros now leave."""
        usage = self.macros.leftover()
        self.values = self._base_values(usage)
        marginal_value = self._marginal_value()
        self.kept = self.merge_tree.usable & (self.values >= marginal_value)
        self._set_subwords(self._learn_subwords(usage, max(threshold, marginal_value), self.budget.max_subwords))

    def _learn_subwords(self, usage: Usage, threshold: float, limit: int, barred: Sequence[Array] = ()) -> Merges:
        """Merges that go on from where the base's stop. A word seen once may recur, but is too rare to train."""
        taken = np.concatenate((self.taken, self.index.candidates.hash[self.macros.chosen], *barred))
        min_documents = self.budget.min_examples if self.budget.is_for_training else 1
        rule = MergeLimits(limit, max(threshold, self._min_gain), min_documents, _SUBWORD_DISCOUNT)
        pretokens, _ = self.pretokens.encode(self.kept, self.whole)
        frozen = np.repeat(self.frozen, np.diff(pretokens.starts))
        return learn_merges(pretokens, usage, frozen, self.token_bytes, taken, rule)

    def _set_subwords(self, subwords: Merges) -> None:
        self.subword_gains = subwords.gains
        self.pretoken_costs = np.where(self.is_decision, 1, np.diff(subwords.encoded.starts))

    def settle(self) -> Selection:
        """Fit the vocabulary's size exactly, and drop the tokens that the final encoding uses too little."""
        macros, admission = self.macros, self._admission_threshold()
        macros.chosen &= macros.gains >= admission
        macros.keep_best(self._n_free)
        macros.drop_rare(self.pretoken_costs)
        usage = macros.leftover()
        self.values = self._base_values(usage)
        if self.budget.may_grow:
            self._n_base_needed = self._n_base_tokens_for_no_loss(usage)
        self._add_tails()
        n_left = self._n_free - int(macros.chosen.sum()) - len(self._tails)
        n_subwords = min(int((self.subword_gains >= admission).sum()), n_left)
        self._fill(n_subwords, admission)
        subwords = self._frequent_subwords(usage, admission, n_subwords)
        self._set_subwords(subwords)
        self._fill(len(subwords.gains), admission)
        gains = macros.gains[macros.chosen]
        macros.recount(macros.chosen, self.pretoken_costs, as_shipped=True)
        return self._selection(subwords, gains)

    def _add_tails(self) -> None:
        """They count as macros."""
        given = self._given
        if self.budget.is_for_training:
            macros = self._macro_texts()
            tails = [text for text in opening_tails(macros, given.documents, self.base) if text not in given.decisions]
            self._tails = tails[: min(self.budget.max_macros, self._n_free) - len(macros)]
            self.taken = np.union1d(self.taken, hash_strings([text.encode() for text in self._tails])[0])

    def _macro_texts(self) -> list[str]:
        candidates, held = self.index.candidates, np.flatnonzero(self.macros.chosen)
        starts = candidates.positions[candidates.first[held]].tolist()
        return list(map(self.index.lattice.text, starts, candidates.n_atoms[held].tolist()))

    def _n_base_tokens_for_no_loss(self, usage: Usage) -> int:
        """The fewest base tokens at which pruning is expected to lose little, or little beside what is saved.

        Leave one out: a token that just one example uses stands for those that the next example will, so the loss is
        the use of such tokens that would have been pruned had their example been missing.
        """
        weight, n_documents = self.merge_tree.usage(self.unpruned, usage)
        if_unseen = self._prior.expected(weight, self.merge_tree.usable & (n_documents <= 1))
        used = np.flatnonzero((weight > 0) & np.isfinite(self.values))
        values = np.where(n_documents <= 1, if_unseen, self.values)[used]
        order = np.argsort(values, kind="stable")
        saved = self._generated_before - self.macros.state.dearest_cost
        allowed = max(_MAX_LOSS * self._generated_before, _MAX_LOSS_OF_SAVING * saved)
        # One more such token is assumed than was seen, so that a tiny corpus proves nothing.
        lost = np.cumsum(weight[used][order]) + self.index.lattice.price.max(initial=0)
        n_lost = int(np.searchsorted(lost, allowed, side="right"))
        if n_lost == len(used) > 0:
            return 0
        return int((self.values >= (values[order[n_lost - 1]] if n_lost else 0)).sum())

    def _fill(self, n_subwords: int, admission: float) -> None:
        """Fill the room that is left with the base's best tokens."""
        # Runs of spaces can divide one text into atoms in two ways, and so make two candidates of it.
        macros = np.unique(self.index.candidates.hash[self.macros.chosen])
        are_macros = np.isin(self.token_bytes.hash, macros)
        n_macros = len(macros) - int(are_macros.sum())
        n_others = n_macros + len(self._tails) + n_subwords + self.budget.n_set_aside
        self.values[are_macros] = np.inf
        n_wanted = (self.values >= admission if self.budget.row_share else self.merge_tree.usable).sum()
        vocab_size = min(self.budget.vocab_size, n_others + int(n_wanted))
        vocab_size = aligned(vocab_size, n_others + int(np.isposinf(self.values).sum()))
        if (needed := n_others + self._n_base_needed) > vocab_size:
            vocab_size = needed + -needed % SIZE_MULTIPLE
        self.kept = self.merge_tree.best(self._used_first(vocab_size - n_others), vocab_size - n_others)

    def _used_first(self, room: int) -> Array:
        """The values, but with the tokens of the training text above all others, even where a macro hides them.

        Where a runtime ignores the macros, that text then still gets the base's own split. In a vocabulary that they
        would mostly fill, unseen text needs the room more.
        """
        used = self.merge_tree.raise_parents((self._in_base_split | (self.n_documents_at_start > 0)).astype(float)) > 0
        if used.sum() > room / 2:
            return self.values
        return self.values + used * (self.values.max(where=np.isfinite(self.values), initial=0) + 1)

    def _frequent_subwords(self, usage: Usage, admission: float, limit: int) -> Merges:
        """Subwords that each occur in enough documents once all have been applied, if the preset asks for that."""
        barred: list[Array] = []
        for attempt in range(limit + _MAX_RETRIES + 1):
            subwords = self._learn_subwords(usage, admission, limit, barred)
            if not self.budget.is_for_training:
                break
            n_base = len(self.base.tokens)
            parse = self.index.counter.parse
            n_documents = n_documents_of_tokens(
                self.index.lattice, parse.visited & (parse.macro == 0), subwords.encoded, n_base, len(subwords.gains)
            )
            rare = np.flatnonzero(n_documents < self.budget.min_examples)
            if not len(rare):
                break
            if attempt < _MAX_RETRIES:
                barred.append(subwords.hashes[rare])
            else:
                limit = int(rare[0])
        return subwords

    def _selection(self, subwords: Merges, gains: Array) -> Selection:
        base, lattice, candidates = self.base, self.index.lattice, self.index.candidates
        parse, steps, merges = self.index.counter.parse, lattice.steps, subwords.as_strings(base.tokens)
        n_steps = np.bincount(lattice.step[parse.visited & (parse.macro == 0)], minlength=len(steps.stride))
        n_pretokens = np.bincount(steps.pretokens, np.repeat(n_steps, np.diff(steps.starts)), len(lattice.pretokens))
        uses = subwords.encoded.uses(n_pretokens, len(base.tokens) + len(merges))[len(base.tokens) :].tolist()
        new_tokens = [
            NewToken(left + right, "subword", n_uses, gain)
            for (left, right), n_uses, gain in zip(merges, uses, subwords.gains.tolist(), strict=True)
        ]
        held, macros = np.flatnonzero(self.macros.chosen), self._macro_texts()
        uses = np.bincount(parse.macro[parse.visited], minlength=len(candidates.parent))[held].tolist()
        kinds = [MINERS[miner] for miner in candidates.miner[held].tolist()]
        new_tokens += map(NewToken, map(base.to_token_string, macros), kinds, uses, gains.tolist())
        new_tokens += [NewToken(base.to_token_string(text), "tail", 0, 0) for text in self._tails]

        values = np.concatenate((self.values[self.kept & np.isfinite(self.values)], subwords.gains, gains))
        tokens, base_merges = base.pruned(self.kept)
        if not (self.budget.is_for_training or self.frozen.any()):
            merges += _shortcuts(new_tokens, tokens, set(merges))
        selection = Selection(
            tokens + [new.token for new in new_tokens], base_merges + merges, new_tokens, macros, self._tails,
            splits_words=self._splits_words,
            token_values=values / (self.cost_before or 1), cost_after=self.macros.state.cost,
        )  # fmt: skip
        return (
            self.unspaced.complete(selection, self.kept & ~np.isin(self.token_bytes.hash, candidates.hash))
            if self.unspaced
            else selection
        )


def _tokens_in_base_split(given: MethodInput) -> Array:
    """A mask of the tokens that the base gives a sample. The lattice lacks those inside decisions and across edges."""
    base, sample = given.base, given.documents.split(_BASE_SPLIT_BYTES)[0]
    used = np.zeros(len(base.tokens), bool)
    if given.decisions:
        texts = [document.text[:_BASE_SPLIT_BYTES] for document in sample]
        encodings = untruncated(base.tokenizer).encode_batch_fast(texts, add_special_tokens=False)
        tokens = map(base.tokenizer.id_to_token, {i for encoding in encodings for i in encoding.ids})
        used[[base.index[token] for token in tokens if token in base.index]] = True
    return used


def _shortcuts(new_tokens: list[NewToken], kept: list[str], merges: set[tuple[str, str]]) -> list[tuple[str, str]]:
    """Every other way to join two tokens into a new word. These merges find it inside longer words."""
    held = set(kept)
    words = [new.token for new in new_tokens if new.kind in ("word", "subword") and new.token not in held]
    held.update(words)
    pairs = ((word[:at], word[at:]) for word in dict.fromkeys(words) for at in range(1, len(word)))
    return [pair for pair in pairs if held.issuperset(pair) and pair not in merges]
