"""The methods that start with ordinary BPE within words, trained from scratch."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import regex
from tokenizers import models

from vocabx_hf.tokenizer.patterns import BY_CHARACTER
from vocabx_hf.vocabulary.bpe.encode import Strings, TokenSequences
from vocabx_hf.vocabulary.bpe.prune import token_usage
from vocabx_hf.vocabulary.bpe.train import CompetingMerges, Merges, describe_tokens, learn_merges
from vocabx_hf.vocabulary.kernels import Array
from vocabx_hf.vocabulary.methods import MethodInput, NewToken, Selection
from vocabx_hf.vocabulary.methods.baselines.counting import (
    Counts,
    by_frequency,
    count,
    encode_runs,
    merge_runs,
    reserved,
)

# BoundlessBPE joins only the words that hold a letter.
_ELIGIBLE = regex.compile(r"\p{L}")
# Tried before the base's pattern. The papers' patterns take digits by threes.
_OWN_WORDS = rf"{BY_CHARACTER}|\p{{N}}{{1,3}}"
_PRIVATE_USE = 0x10000

# Pruned BPE is trained this far, so that each visible token may have several internal ones.
_MAX_MERGES_PER_TOKEN = 4
# Its default threshold, as a share of the frequency of the first stage's last merge.
_EXPOSURE_SHARE = 0.4


class WordBpe:
    """Trained once, and read at any number of merges. Tokens are numbered as in the base, and merges after those."""

    def __init__(self, inputs: MethodInput, counts: Counts, limit: int | None = None) -> None:
        base, self._counts = inputs.base, counts
        self._words = Strings.of_texts(base, counts.words)
        self.alphabet = self._alphabet(inputs)
        """A mask of the base's tokens that are kept without being merged."""
        self.n_free = inputs.vocab_size - int(self.alphabet.sum())
        self.n_base = len(base.tokens)
        letters = self._words.encode(self.alphabet, merges=np.zeros((0, 3), np.int32))[0]
        limit = min(self.n_free, inputs.budget.max_subwords) if limit is None else limit
        rule = by_frequency(inputs, limit, as_macro=False)
        token_bytes = describe_tokens(base.tokens, base.byte_level)
        frozen = np.zeros(len(letters.tokens), bool)
        learnt = learn_merges(letters, counts.usage, frozen, token_bytes, reserved(inputs), rule)
        self.frequencies, self.merges = learnt.gains, learnt.as_strings(base.tokens)
        self.table = np.column_stack((learnt.pairs, self.n_base + np.arange(len(self.merges)))).astype(np.int32)
        self.names = base.tokens + [left + right for left, right in self.merges]

    def _alphabet(self, inputs: MethodInput) -> Array:
        """Bytes and required tokens; and, where the base's units are characters, the commonest of those."""
        is_letter = np.array([len(token) == 1 for token in inputs.base.tokens])
        letters = self._words.encode(is_letter | inputs.merge_tree.required, merges=np.zeros((0, 3), np.int32))[0]
        uses = token_usage(letters, self._counts.usage, len(is_letter))[0] * ~inputs.merge_tree.required
        commonest = np.argsort(-uses, kind="stable")[: min(np.count_nonzero(uses), inputs.n_free // 2)]
        return inputs.merge_tree.required | np.isin(np.arange(len(uses)), commonest)

    def encode(self, n_merges: int, strings: Strings | None = None) -> TokenSequences:
        """The corpus's words, or other strings, under the first merges."""
        return (strings or self._words).encode(self.alphabet, merges=self.table[:n_merges])[0]

    def tokens(self, n_merges: int) -> list[str]:
        return [self.names[i] for i in np.flatnonzero(self.alphabet)] + self.names[self.n_base :][:n_merges]

    def exposure(self, n_merges: int) -> Array:
        """Each token's uses in the corpus under the first merges."""
        return self.encode(n_merges).uses(self._counts.usage.weight, len(self.names))

    def new_tokens(self, n_merges: int) -> list[NewToken]:
        columns = (self.names[self.n_base :][:n_merges], self.exposure(n_merges)[self.n_base :].tolist())
        return [NewToken(name, "subword", *figures) for name, *figures in zip(*columns, self.frequencies, strict=False)]


def fvt(inputs: MethodInput) -> Selection:
    """Fast Vocabulary Transfer (Gee et al. 2022): a new subword vocabulary, trained on the task's text.

    Tokens that the base has too keep their embeddings, and each of the others gets the mean of its base tokens'.
    """
    bpe = WordBpe(inputs, count(inputs))
    n_merges = len(bpe.merges)
    return Selection(bpe.tokens(n_merges), bpe.merges, bpe.new_tokens(n_merges), encoder="words")


class _Boundless(NamedTuple):
    pattern: str
    counts: Counts
    bpe: WordBpe
    supermerges: Merges
    """Over words. Its competing merges are the ordinary merges that are kept."""


def _train_boundless(inputs: MethodInput) -> _Boundless:
    pattern = f"{_OWN_WORDS}|{inputs.base.pattern}"
    counts = count(inputs, _ELIGIBLE.search, pattern)
    bpe = WordBpe(inputs, counts)
    tokens, starts = bpe.encode(len(bpe.merges))
    n_merges_to_whole = np.maximum(tokens[starts[:-1]] - bpe.n_base + 1, 0)
    ready = np.where(np.diff(starts) == 1, n_merges_to_whole, len(bpe.merges) + 1).astype(np.int32)
    names = list(map(inputs.base.to_token_string, counts.words))
    competing = CompetingMerges(bpe.frequencies, ready, min(inputs.budget.max_macros, bpe.n_free))
    supermerges = merge_runs(inputs, counts.runs, names, np.ones(len(names), bool), bpe.n_free, competing)
    return _Boundless(pattern, counts, bpe, supermerges)


def boundless_bpe(inputs: MethodInput) -> Selection:
    """BoundlessBPE (Schmidt et al. 2025), in the two phases of "Faster Superword Tokenization".

    Phase 1 is ordinary BPE. Phase 2 replays its merges against *supermerges* of neighbouring words that have become one
    token each, and takes whichever pair is more frequent. `tokenizers` cannot merge words after it has split them, so
    the file matches the superwords longest first.
    """
    pattern, counts, bpe, supermerges = trained = _train_boundless(inputs)
    n_merges = supermerges.n_competing
    names = list(map(inputs.base.to_token_string, counts.words))
    superwords = NewToken.of_merges(supermerges, names, counts.runs.usage.weight, "phrase")
    return Selection(
        bpe.tokens(n_merges) + [new.token for new in superwords],
        bpe.merges[:n_merges],
        bpe.new_tokens(n_merges) + superwords,
        [left + right for left, right in supermerges.as_strings(counts.words)],
        encoder="words",
        pattern=pattern,
        count_own=_boundless_encoder(inputs, trained),
    )


def _boundless_encoder(inputs: MethodInput, trained: _Boundless) -> Callable[[list[str]], int]:
    """BPE within each word, then the supermerges in order: a second BPE, in which each word is one character."""
    pattern, counts, bpe, supermerges = trained
    tokens = dict.fromkeys(bpe.tokens(supermerges.n_competing))
    vocab, merges = {token: i for i, token in enumerate(tokens)}, bpe.merges[: supermerges.n_competing]
    within = models.BPE(vocab, merges, ignore_merges=True, byte_fallback=not inputs.base.byte_level)
    members = np.unique(supermerges.pairs[supermerges.pairs < len(counts.words)]).tolist()
    symbols = {counts.words[word]: chr(_PRIVATE_USE + i) for i, word in enumerate(members)}
    merges = supermerges.as_strings([symbols.get(word, "") for word in counts.words])
    names = dict.fromkeys([" ", *symbols.values(), *(left + right for left, right in merges)])
    across = models.BPE({name: i for i, name in enumerate(names)}, merges)
    find_words = regex.compile(pattern).findall

    def n_tokens(text: str) -> int:
        words = find_words(text)
        others = (inputs.base.to_token_string(word) for word in words if word not in symbols)
        n_within = sum(len(within.tokenize(word)) - 1 for word in others)
        return n_within + len(across.tokenize("".join(symbols.get(word, " ") for word in words)))

    return lambda texts: sum(map(n_tokens, texts))


def superbpe(inputs: MethodInput) -> Selection:
    """SuperBPE (Liu et al. 2025): BPE within words, then a set number of merges that are free to cross them.

    That number is `max_macros`, or else as many as BoundlessBPE makes on the same text.
    """
    n_across = (
        len(_train_boundless(inputs).supermerges.gains)
        if inputs.config.max_macros is None
        else inputs.config.max_macros
    )
    counts = count(inputs, bool)
    bpe = WordBpe(inputs, counts)
    n_across = min(n_across, bpe.n_free)
    n_within = min(len(bpe.merges), bpe.n_free - n_across)
    runs = encode_runs(inputs, counts, lambda strings: bpe.encode(n_within, strings))
    names = bpe.names[: bpe.n_base + n_within]
    across = merge_runs(inputs, runs, names, np.concatenate((bpe.alphabet, np.ones(n_within, bool))), n_across)

    phrases = NewToken.of_merges(across, names, runs.usage.weight, "phrase")
    tokens = bpe.tokens(n_within) + [new.token for new in phrases]
    merges = bpe.merges[:n_within] + across.as_strings(names)
    return Selection(tokens, merges, bpe.new_tokens(n_within) + phrases, encoder="across_words")


def pruned_bpe(inputs: MethodInput) -> Selection:
    """Pruned BPE (Shao 2026): tokens that BPE seldom leaves standing become internal, and make room for further merges.

    An internal token still builds larger ones, and expands into its parts where it is left over. `tokenizers` cannot do
    that, so the file holds the paper's other encoder, which takes the fewest visible tokens.
    """
    n_wanted = min(inputs.n_free, inputs.budget.max_subwords)
    bpe = WordBpe(inputs, count(inputs), _MAX_MERGES_PER_TOKEN * n_wanted)
    n_wanted = min(n_wanted, bpe.n_free)
    n_merges = min(n_wanted, len(bpe.merges))
    threshold = inputs.config.min_exposure
    if threshold is None:
        threshold = _EXPOSURE_SHARE * bpe.frequencies[n_merges - 1] if n_merges else 0
    while True:  # Later merges lower the exposure of earlier tokens, so it is counted again after each stage.
        exposure = bpe.exposure(n_merges)[bpe.n_base :][:n_merges]
        visible = np.flatnonzero(exposure >= threshold)
        if len(visible) >= n_wanted or n_merges == len(bpe.merges):
            break
        n_merges = min(n_merges + n_wanted - len(visible), len(bpe.merges))
    # A small corpus runs out of pairs first. The room that is left goes to the best internal tokens.
    visible = np.sort(np.argsort(-exposure, kind="stable")[:n_wanted])

    new_tokens = [NewToken(bpe.names[bpe.n_base + i], "subword", int(exposure[i]), bpe.frequencies[i]) for i in visible]
    tokens = bpe.tokens(0) + [new.token for new in new_tokens]
    count_own = _pruned_encoder(inputs, bpe, n_merges, visible)
    return Selection(tokens, [], new_tokens, encoder="fewest_tokens", count_own=count_own)


def _pruned_encoder(inputs: MethodInput, bpe: WordBpe, n_merges: int, visible: Array) -> Callable[[list[str]], int]:
    widths = np.ones(bpe.n_base + n_merges, np.int64)
    for left, right, token in np.delete(bpe.table[:n_merges], visible, axis=0).tolist():
        widths[token] = widths[left] + widths[right]
    find_words = regex.compile(inputs.base.pattern).findall

    def n_tokens(texts: list[str]) -> int:
        words = Counter(word for text in texts for word in find_words(text))
        encoded = bpe.encode(n_merges, Strings.of_texts(inputs.base, words))
        return int(encoded.uses(np.array(list(words.values())), len(widths)) @ widths)

    return n_tokens
