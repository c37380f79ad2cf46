"""Divide the vocabulary among macros, subwords and the base's tokens, by what each saves after the others.

A threshold falls round by round. Each round recounts the gains, drops the macros that no longer pay, and adds those
that gain the threshold. It stops falling at the admission threshold: the value of the weakest token that fits in the
vocabulary. A few more rounds at that level swap weak tokens for better ones.
"""

import math
from dataclasses import dataclass

import numpy as np

from vocabx_hf.progress import bar
from vocabx_hf.vocabulary.bpe.train import Merges
from vocabx_hf.vocabulary.kernels import hash_strings
from vocabx_hf.vocabulary.lattice.usage import Usage, base_path, n_documents_of_tokens
from vocabx_hf.vocabulary.methods import MINERS, SIZE_MULTIPLE, MethodInput, NewToken, Selection, aligned
from vocabx_hf.vocabulary.methods.vocabx.macros import CandidateIndex, Macros
from vocabx_hf.vocabulary.methods.vocabx.policy import apply_policy
from vocabx_hf.vocabulary.methods.vocabx.repeats import Repeats
from vocabx_hf.vocabulary.methods.vocabx.tails import opening_tails
from vocabx_hf.vocabulary.methods.vocabx.unspaced import Unspaced
from vocabx_hf.vocabulary.methods.vocabx.words import Words

# Each round's threshold is this share of the last. A steeper fall is faster, and takes more macros that overlap.
_FALL = 0.7
_N_SWAP_ROUNDS = 8
# Subwords change slowly, and learning them takes longer than a round does.
_ROUNDS_PER_RELEARN = 3
# Gains mostly fall, so a candidate below this share of the threshold is not recounted, except in these swap rounds.
_LIVE = 0.5
_FULL_RECOUNTS = (1, 3)
# Barring a rare subword may make others rare. After this many tries, the list is cut at the first rare one.
_MAX_RETRIES = 8
# Nothing that saves less than this share of a token is admitted, however much room there is.
_LEAST_GAIN = 0.1
# A token that saves this share of an average answer, over all the examples, is worth learning. Short answers have few
# places to go wrong: tokens that cost a grader's comments two points of chrF cost one-line replies none.
_SHARE_OF_AN_ANSWER = 0.4
# What pruning may lose by default: this share of the generated text's cost, or this share of what is saved there.
_MAX_LOSS = 0.001
_MAX_LOSS_OF_SAVING = 0.2


@dataclass(frozen=True)
class Search:
    """`macros` and `words` hold what is chosen so far. The rest never changes."""

    inputs: MethodInput
    index: CandidateIndex
    macros: Macros
    words: Words
    cost_before: float
    generated_cost_before: float
    min_gain: float
    """What makes a new token worth learning."""


def start_search(inputs: MethodInput, index: CandidateIndex, unspaced: Unspaced | None) -> Search:
    lattice, candidates = index.lattice, index.candidates
    on_pretoken = base_path(lattice.step, lattice.steps.stride)
    repeats = Repeats(lattice, candidates, on_pretoken, inputs.base.space_joins_digits)
    vetoed, vetoed_positions = apply_policy(repeats, inputs.config, inputs.barred)
    words = Words(inputs, lattice, on_pretoken, vetoed_positions)

    nearest = np.minimum(np.searchsorted(words.taken, candidates.hash), len(words.taken) - 1)
    is_new = words.taken[nearest] != candidates.hash
    if unspaced:
        is_new |= np.isin(candidates.hash, words.token_bytes.hash[unspaced.words])
    eligible = is_new & ~vetoed
    eligible[0] = False
    macros = Macros(index, eligible, inputs.budget)
    macros.recount(eligible, words.pretoken_costs)
    words.revalue(macros.leftover())

    # In a small corpus a token cannot save much, yet one that most examples use is easily learnt.
    n_examples = len(inputs.documents)
    least_saving = min(inputs.budget.min_saving, n_examples / 2) * float(lattice.price.max(initial=0))
    min_gain = min(least_saving, _SHARE_OF_AN_ANSWER * macros.state.dearest_cost / max(n_examples, 1))
    return Search(inputs, index, macros, words, macros.state.cost, macros.state.dearest_cost, min_gain)


def run_rounds(search: Search) -> None:
    macros = search.macros
    limit = min(search.inputs.budget.max_macros, search.inputs.n_free)
    with bar("Choosing tokens", 1) as show:
        top = threshold = max(macros.gains.max(), macros.leftover().weight.max(initial=0), 1e-6)
        n_rounds = n_swap_rounds = 0
        while n_swap_rounds < _N_SWAP_ROUNDS:
            admission = _admission_threshold(search)
            threshold = admission if n_swap_rounds else max(threshold * _FALL, admission)
            n_rounds += 1
            n_swap_rounds += threshold == admission
            macros.update_selection(max(threshold, search.min_gain), admission, limit)
            _recount(search, max(threshold * _FALL, admission), n_swap_rounds)
            should_refit = n_swap_rounds % 2 == 1 if n_swap_rounds else n_rounds % _ROUNDS_PER_RELEARN == 0
            if should_refit:
                _refit_words(search, threshold)
            show(0.9 * math.log(max(top / threshold, 1)) / math.log(max(top / admission, 2)))


def _recount(search: Search, threshold: float, n_swap_rounds: int) -> None:
    """Prepare a round at this threshold. The swap rounds, and those that a sample cannot judge, count all."""
    macros = search.macros
    least = search.inputs.settings.min_sample_gain * search.words.least_price
    in_full = n_swap_rounds in _FULL_RECOUNTS or bool(n_swap_rounds and macros.estimator)
    if macros.estimator and least and (n_swap_rounds or threshold * macros.estimator.share < least):
        macros.estimator = None
        in_full = True
    live = macros.eligible if in_full else macros.chosen | (macros.gains >= threshold * _LIVE)
    macros.recount(live, search.words.pretoken_costs, steady=n_swap_rounds > 1)


def _admission_threshold(search: Search) -> float:
    """The least that a new token must gain to be admitted."""
    return max(_marginal_value(search), search.words.least_price * _LEAST_GAIN)


def _marginal_value(search: Search) -> float:
    """The value of the weakest token that fits, or what a row of the head costs if that is more."""
    macros, words = search.macros, search.words
    held = np.concatenate((words.values, words.subword_gains, macros.gains[macros.chosen]))
    n_over = len(held) - search.inputs.vocab_size
    weakest = float(np.partition(held, n_over)[n_over]) if n_over > 0 else 0
    # The dearest role is the one that is generated, and plain text has only one.
    row_cost = search.inputs.budget.row_share * macros.state.dearest_cost
    # Where only required tokens fit, the weakest is infinite; nothing can save more than all there is.
    return min(max(weakest, row_cost), 2 * search.cost_before + 1)


def _refit_words(search: Search, threshold: float) -> None:
    """Prune the base and learn the subwords afresh, for the text that the macros now leave."""
    words = search.words
    usage = search.macros.leftover()
    words.revalue(usage)
    marginal_value = _marginal_value(search)
    words.kept = search.inputs.merge_tree.usable & (words.values >= marginal_value)
    threshold = max(threshold, marginal_value, search.min_gain)
    subwords = words.learn_subwords(usage, threshold, search.inputs.budget.max_subwords, [search.macros.hashes()])
    words.adopt(subwords.gains, subwords.encoded)


def settle(search: Search, unspaced: Unspaced | None) -> Selection:
    """Fit the vocabulary's size exactly, and drop the tokens that the final encoding uses too little."""
    inputs, macros, words = search.inputs, search.macros, search.words
    admission = _admission_threshold(search)
    macros.chosen &= macros.gains >= admission
    macros.keep_best(inputs.n_free)
    macros.drop_rare(words.pretoken_costs)
    usage = macros.leftover()
    words.revalue(usage)

    saved = search.generated_cost_before - macros.state.dearest_cost
    allowed_loss = max(_MAX_LOSS * search.generated_cost_before, _MAX_LOSS_OF_SAVING * saved)
    n_base_needed = words.n_needed(usage, allowed_loss) if inputs.budget.may_grow else 0
    tails = _tails(inputs, macros.texts())
    n_left = inputs.n_free - int(macros.chosen.sum()) - len(tails)
    n_subwords = min(int((words.subword_gains >= admission).sum()), n_left)
    _fill(search, len(tails) + n_subwords, n_base_needed, admission)
    subwords = _frequent_subwords(search, usage, max(admission, search.min_gain), n_subwords, tails)
    words.adopt(subwords.gains, subwords.encoded)
    _fill(search, len(tails) + len(subwords.gains), n_base_needed, admission)

    selection = _selection(search, subwords, tails)
    if unspaced:
        return unspaced.complete(selection, words.kept & ~np.isin(words.token_bytes.hash, search.index.candidates.hash))
    return selection


def _tails(inputs: MethodInput, macros: list[str]) -> list[str]:
    """They count as macros."""
    if not inputs.budget.is_for_training:
        return []
    tails = [text for text in opening_tails(macros, inputs.documents, inputs.base) if text not in inputs.decisions]
    return tails[: min(inputs.budget.max_macros, inputs.n_free) - len(macros)]


def _fill(search: Search, n_new: int, n_base_needed: int, admission: float) -> None:
    """Fill the room that the macros and `n_new` other new tokens leave with the base's best tokens."""
    budget, words = search.inputs.budget, search.words
    # Runs of spaces can divide one text into atoms in two ways, and so make two candidates of it.
    macros = np.unique(search.macros.hashes())
    are_macros = np.isin(words.token_bytes.hash, macros)
    n_others = len(macros) - int(are_macros.sum()) + n_new + budget.n_set_aside
    words.values[are_macros] = np.inf
    n_wanted = (words.values >= admission if budget.row_share else search.inputs.merge_tree.usable).sum()
    vocab_size = min(budget.vocab_size, n_others + int(n_wanted))
    vocab_size = aligned(vocab_size, n_others + int(np.isposinf(words.values).sum()))
    if (needed := n_others + n_base_needed) > vocab_size:
        vocab_size = needed + -needed % SIZE_MULTIPLE
    words.keep_best(vocab_size - n_others)


def _frequent_subwords(search: Search, usage: Usage, threshold: float, limit: int, tails: list[str]) -> Merges:
    """Subwords that each occur in enough documents once all have been applied, if the preset asks for that."""
    budget = search.inputs.budget
    n_base = len(search.inputs.base.tokens)
    barred = [search.macros.hashes(), hash_strings([text.encode() for text in tails])[0]]
    for attempt in range(limit + _MAX_RETRIES + 1):
        subwords = search.words.learn_subwords(usage, threshold, limit, barred)
        if not budget.is_for_training:
            break
        at = search.macros.uncovered
        n_documents = n_documents_of_tokens(search.index.lattice, at, subwords.encoded, n_base, len(subwords.gains))
        rare = np.flatnonzero(n_documents < budget.min_examples)
        if not len(rare):
            break
        if attempt < _MAX_RETRIES:
            barred.append(subwords.hashes[rare])
        else:
            limit = int(rare[0])
    return subwords


def _selection(search: Search, subwords: Merges, tails: list[str]) -> Selection:
    base, macros, words = search.inputs.base, search.macros, search.words
    macro_gains = macros.gains[macros.chosen]
    macros.recount(macros.chosen, words.pretoken_costs, as_shipped=True)

    lattice, candidates, parse = search.index.lattice, search.index.candidates, search.index.counter.parse
    steps = lattice.steps
    n_steps = np.bincount(lattice.step[macros.uncovered], minlength=len(steps.stride))
    n_pretokens = np.bincount(steps.pretokens, np.repeat(n_steps, np.diff(steps.starts)), len(lattice.pretokens))
    new_tokens = NewToken.of_merges(subwords, base.tokens, n_pretokens, "subword")
    texts = macros.texts()
    uses = np.bincount(parse.macro[parse.visited], minlength=len(candidates.parent))[macros.chosen].tolist()
    kinds = [MINERS[miner] for miner in candidates.miner[macros.chosen].tolist()]
    new_tokens += map(NewToken, map(base.to_token_string, texts), kinds, uses, macro_gains.tolist())
    new_tokens += [NewToken(base.to_token_string(text), "tail", 0, 0) for text in tails]

    tokens, base_merges = base.pruned(words.kept)
    merges = subwords.as_strings(base.tokens)
    splits_words = not search.inputs.budget.is_for_training
    if splits_words and words.are_all_free:
        merges += _shortcuts(new_tokens, tokens, set(merges))
    values = np.concatenate((words.values[words.kept & np.isfinite(words.values)], subwords.gains, macro_gains))
    return Selection(
        tokens=tokens + [new.token for new in new_tokens],
        merges=base_merges + merges,
        new_tokens=new_tokens,
        macros=texts,
        tails=tails,
        splits_words=splits_words,
        token_values=values / (search.cost_before or 1),
        cost_after=macros.state.cost,
    )


def _shortcuts(new_tokens: list[NewToken], kept: list[str], merges: set[tuple[str, str]]) -> list[tuple[str, str]]:
    """Every other way to join two tokens into a new word. These merges find it inside longer words."""
    held = set(kept)
    words = [new.token for new in new_tokens if new.kind in ("word", "subword") and new.token not in held]
    held.update(words)
    pairs = ((word[:at], word[at:]) for word in dict.fromkeys(words) for at in range(1, len(word)))
    return [pair for pair in pairs if held.issuperset(pair) and pair not in merges]
