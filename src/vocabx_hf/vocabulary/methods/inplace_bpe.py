"""In-place expansion (arXiv 2607.15232): BPE training goes on from the base's merges, and the base is pruned.

It stays within words, unless `max_macros` asks for that many merges that are free to cross them.
"""

from dataclasses import replace

import numpy as np

from vocabx_hf.vocabulary.choice import Choice
from vocabx_hf.vocabulary.methods.across_words import encode_runs, listed, merge_runs
from vocabx_hf.vocabulary.methods.counting import Runs
from vocabx_hf.vocabulary.methods.pruned_base import base_values, encode_words, share_rows
from vocabx_hf.vocabulary.methods.task import Task


def choose(task: Task) -> Choice:
    base, across = task.base, bool(task.options.max_macros)
    counts = task.count(bool if across else None)
    if across:
        runs = encode_runs(task, counts, lambda strings: strings.encode(task.ancestry.usable)[0])
    else:
        words = encode_words(task, counts)
        runs = Runs(words, counts.usage, np.repeat(counts.protected, np.diff(words.starts)))
    limit = min(task.n_free, task.budget.max_macros if across else task.budget.max_subwords)
    merges = merge_runs(task, runs, base.tokens, np.ones(len(base.tokens), bool), limit)
    kept, n_new = share_rows(task, base_values(task, runs.members, runs.usage), merges.gains, merges.pairs)

    new_tokens = listed(merges, base.tokens, runs.usage, "phrase" if across else "subword")[:n_new]
    tokens, base_merges = base.pruned(kept)
    tokens += (new.token for new in new_tokens)
    choice = Choice(tokens, base_merges + merges.spelt(base.tokens)[:n_new], new_tokens)
    return replace(choice, encoder="across_words") if across else choice
