"""The methods that keep the base's BPE: its tokens and the new ones compete by frequency."""

from dataclasses import replace

import numpy as np

from vocabx_hf.tokenizer.patterns import MAX_MACRO_BYTES
from vocabx_hf.vocabulary.bpe.encode import Strings, TokenSequences
from vocabx_hf.vocabulary.bpe.prior import UnseenPrior
from vocabx_hf.vocabulary.bpe.prune import token_usage
from vocabx_hf.vocabulary.kernels import Array, Interner, keys_of_runs
from vocabx_hf.vocabulary.lattice.usage import Usage
from vocabx_hf.vocabulary.methods import MethodInput, NewToken, Selection
from vocabx_hf.vocabulary.methods.baselines.counting import Counts, Runs, count, encode_runs, merge_runs

# The longest n-gram of multi-word tokenization.
MAX_WORDS = 5


def mwt(inputs: MethodInput) -> Selection:
    """Multi-word tokenization (Gee et al. 2023): the commonest word n-grams become tokens, matched left to right."""
    base, counts = inputs.base, count(inputs, bool)
    limit, frequencies = min(inputs.budget.max_macros, inputs.n_free), {}
    for n_words in range(2, MAX_WORDS + 1):
        for frequency, words in zip(*_commonest(counts.runs, n_words, inputs.budget.min_examples, limit), strict=True):
            text = "".join(counts.words[word] for word in words)
            if len(text.encode()) <= MAX_MACRO_BYTES and base.to_token_string(text) not in base.index:
                frequencies[text] = float(frequency)
    ranked = sorted(frequencies, key=lambda text: (-frequencies[text], text))[:limit]
    values = base_values(inputs, encode_words(inputs, counts), counts.usage)
    kept, n_new = share_vocabulary(inputs, values, np.array([frequencies[text] for text in ranked]))

    macros = ranked[:n_new]
    new_tokens = [
        NewToken(base.to_token_string(text), "phrase", int(frequencies[text]), frequencies[text]) for text in macros
    ]
    tokens, merges = base.pruned(kept)
    return Selection(tokens + [new.token for new in new_tokens], merges, new_tokens, macros)


def _commonest(runs: Runs, n_words: int, min_documents: int, limit: int) -> tuple[Array, Array]:
    """The frequencies and the words of the commonest n-grams that never cross a protected edge."""
    words, run_starts = runs.members
    fits = np.arange(len(words)) + n_words <= np.repeat(run_starts[1:], np.diff(run_starts))
    starts = np.flatnonzero(fits)
    grams, firsts = Interner().add(keys_of_runs(words, starts, starts + n_words))
    by_run = TokenSequences(grams, np.searchsorted(starts, run_starts))
    frequency, n_documents = token_usage(by_run, runs.usage, len(firsts))
    frequency[n_documents < min_documents] = 0
    for offset in range(1, n_words):
        frequency[grams[runs.frozen[starts + offset]]] = 0
    best = np.argsort(-frequency, kind="stable")[: min(limit, np.count_nonzero(frequency))]
    return frequency[best], words[starts[firsts[best], None] + np.arange(n_words)]


def inplace_bpe(inputs: MethodInput) -> Selection:
    """In-place expansion (arXiv 2607.15232): BPE training goes on from the base's merges, and the base is pruned.

    It stays within words, unless `max_macros` asks for that many merges that are free to cross them.
    """
    base, across = inputs.base, bool(inputs.config.max_macros)
    counts = count(inputs, bool if across else None)
    if across:
        runs = encode_runs(inputs, counts, lambda strings: strings.encode(inputs.merge_tree.usable)[0])
    else:
        words = encode_words(inputs, counts)
        runs = Runs(words, counts.usage, np.repeat(counts.protected, np.diff(words.starts)))
    limit = min(inputs.n_free, inputs.budget.max_macros if across else inputs.budget.max_subwords)
    merges = merge_runs(inputs, runs, base.tokens, np.ones(len(base.tokens), bool), limit)
    kept, n_new = share_vocabulary(inputs, base_values(inputs, runs.members, runs.usage), merges.gains, merges.pairs)

    new_tokens = NewToken.of_merges(merges, base.tokens, runs.usage.weight, "phrase" if across else "subword")[:n_new]
    tokens, base_merges = base.pruned(kept)
    tokens += (new.token for new in new_tokens)
    selection = Selection(tokens, base_merges + merges.as_strings(base.tokens)[:n_new], new_tokens)
    return replace(selection, encoder="across_words") if across else selection


def encode_words(inputs: MethodInput, counts: Counts) -> TokenSequences:
    strings = list(map(inputs.base.to_token_string, counts.words))
    whole = np.array([inputs.base.index.get(word, -1) for word in strings], np.int32)
    return Strings(inputs.base, strings).encode(inputs.merge_tree.usable, whole)[0]


def base_values(inputs: MethodInput, tokens: TokenSequences, usage: Usage) -> Array:
    weight, n_documents = inputs.merge_tree.usage(tokens, usage)
    prior = UnseenPrior(inputs.base, None, by_script=False)
    return inputs.merge_tree.values(weight, n_documents, np.zeros_like(n_documents), 1, prior)


def share_vocabulary(
    inputs: MethodInput, values: Array, gains: Array, parents: Array | None = None
) -> tuple[Array, int]:
    """A mask of the base's tokens to keep, and how many of the new ones, which come best first.

    A merge's `parents` stay for as long as it does, so no token is left unreachable.
    """
    gains, values = np.minimum.accumulate(gains), values.copy()
    if parents is not None:
        of_base = parents < len(values)
        np.maximum.at(values, parents[of_base], np.column_stack((gains, gains))[of_base])
        inputs.merge_tree.raise_parents(values)
    best = np.argsort(-np.concatenate((values, gains)), kind="stable")[: inputs.vocab_size]
    n_new = int((best >= len(values)).sum())
    return inputs.merge_tree.best(values, inputs.vocab_size - n_new), n_new
