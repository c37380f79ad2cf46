"""The VocabX method: subwords, macros and the base's tokens compete for the vocabulary by the cost that they save.

`choose` is the whole algorithm, in order. Each step's module explains its part.
"""

from dataclasses import replace

from vocabx_hf.vocabulary.lattice.atoms import Atomiser
from vocabx_hf.vocabulary.methods import MethodInput, Selection
from vocabx_hf.vocabulary.methods.vocabx.macros import CandidateIndex
from vocabx_hf.vocabulary.methods.vocabx.selection import Selector
from vocabx_hf.vocabulary.methods.vocabx.unspaced import Unspaced, cuts_between_tokens, is_unspaced


def choose(given: MethodInput) -> Selection:
    # 1. Lay the text out as arrays, with a position for each place where a macro may start (`lattice`).
    splits_words, has_clauses = not given.budget.is_for_training, is_unspaced(given.documents)
    by_character = has_clauses and splits_words and given.config.max_macros is None and not given.budget.copies
    within_clauses = has_clauses and not splits_words
    unspaced = Unspaced(given.base) if by_character else None
    find_cuts = cuts_between_tokens(given.base) if within_clauses else None
    builder = given.new_builder(Atomiser(unspaced.pattern if unspaced else given.base.pattern, splits_words, find_cuts))

    # 2. Find every repeat that enough examples have (`candidates`).
    index = CandidateIndex(given.documents, builder, given.base, given.budget.min_examples, given.settings)

    # 3. Rule out the repeats that the policy vetoes (`policy`), and count what each of the others would
    #    save (`gains`) and what each base token does (`bpe.prune`).
    selector = Selector(index, given, unspaced)

    # 4. Lower a threshold round by round. Each round adds the macros and subwords that gain that much after all the
    #    others, until the threshold meets the value of the weakest token that fits.
    selector.run_rounds()

    # 5. Drop the new tokens that ended up too rare, and fill the rest of the vocabulary with the best base tokens.
    return replace(selector.settle(), within_clauses=within_clauses)
