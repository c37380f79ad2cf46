"""SuperBPE (Liu et al. 2025): BPE within words, then a set number of merges that are free to cross them.

That number is `max_macros`, or else as many as BoundlessBPE makes on the same text.
"""

import numpy as np

from vocabx_hf.vocabulary.choice import Choice
from vocabx_hf.vocabulary.methods.across_words import encode_runs, listed, merge_runs
from vocabx_hf.vocabulary.methods.boundless_bpe import train
from vocabx_hf.vocabulary.methods.task import Task
from vocabx_hf.vocabulary.methods.word_bpe import WordBpe


def choose(task: Task) -> Choice:
    n_across = len(train(task).supermerges.gains) if task.options.max_macros is None else task.options.max_macros
    counts = task.count(bool)
    bpe = WordBpe(task, counts)
    n_across = min(n_across, bpe.n_free)
    n_within = min(len(bpe.merges), bpe.n_free - n_across)
    runs = encode_runs(task, counts, lambda strings: bpe.encode(n_within, strings))
    names = bpe.names[: bpe.n_base + n_within]
    across = merge_runs(task, runs, names, np.concatenate((bpe.alphabet, np.ones(n_within, bool))), n_across)

    phrases = listed(across, names, runs.usage, "phrase")
    tokens = bpe.tokens(n_within) + [new.token for new in phrases]
    merges = bpe.merges[:n_within] + across.spelt(names)
    return Choice(tokens, merges, bpe.new_tokens(n_within) + phrases, encoder="across_words")
