"""The VocabX method: subwords, macros and the base's tokens compete for the vocabulary by the cost that they save.

`choose` is the whole algorithm, in order. Each step's module explains its part.
"""

from dataclasses import replace

from vocabx_hf.vocabulary.lattice.atoms import Atomiser
from vocabx_hf.vocabulary.methods import MethodInput, Selection
from vocabx_hf.vocabulary.methods.vocabx.macros import CandidateIndex
from vocabx_hf.vocabulary.methods.vocabx.selection import run_rounds, settle, start_search
from vocabx_hf.vocabulary.methods.vocabx.unspaced import Unspaced, cuts_between_tokens, is_unspaced


def choose(inputs: MethodInput) -> Selection:
    # 1. Lay the text out as arrays, with a position for each place where a macro may start (`lattice`).
    splits_words = not inputs.budget.is_for_training
    has_clauses = is_unspaced(inputs.documents)
    by_character = has_clauses and splits_words and inputs.config.max_macros is None and not inputs.budget.copies
    within_clauses = has_clauses and not splits_words
    unspaced = Unspaced(inputs.base) if by_character else None
    find_cuts = cuts_between_tokens(inputs.base) if within_clauses else None
    builder = inputs.new_builder(
        Atomiser(unspaced.pattern if unspaced else inputs.base.pattern, splits_words, find_cuts)
    )

    # 2. Find every repeat that enough examples have (`candidates`).
    index = CandidateIndex(inputs.documents, builder, inputs.base, inputs.budget.min_examples, inputs.settings)

    # 3. Rule out the repeats that the policy vetoes (`policy`), and count what each of the others would
    #    save (`gains`) and what each base token does (`words`).
    search = start_search(inputs, index, unspaced)

    # 4. Lower a threshold round by round. Each round adds the macros and subwords that gain that much after all the
    #    others, until the threshold meets the value of the weakest token that fits.
    run_rounds(search)

    # 5. Drop the new tokens that ended up too rare, and fill the rest of the vocabulary with the best base tokens.
    return replace(settle(search, unspaced), within_clauses=within_clauses)
