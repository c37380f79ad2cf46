"""What pruning assumes of unseen text, and of the base's tokens that it will use."""

import functools
import unicodedata

import numpy as np

from vocabx_hf.tokenizer.base import BaseBpe
from vocabx_hf.tokenizer.byte_level import bytes_of_token
from vocabx_hf.vocabulary.kernels import Array

# Each other script is assumed to turn up in this share of the unseen tokens, so its commonest ones stay.
_FOREIGN_SHARE = 0.03
# A script with fewer tokens than this gets less, in proportion.
_FULL_SCRIPT = 500


class Copying:
    """What pruning must know of the base's tokens when answers copy from the prompt.

    A copied value loses the space before its first word. If only one of " Newton" and "Newton" is kept, the model must
    write in several tokens what it read as one, which training hardly shows it. So such space-prefixed variants stay or
    go together. And the unseen words that will be copied look like those that were seen once: names more than verbs.
    """

    def __init__(self, base: BaseBpe, usable: Array) -> None:
        space = base.to_token_string(" ")
        texts = (bytes_of_token(token, base.byte_level).decode(errors="replace") for token in base.tokens)
        categories = [unicodedata.category(text.lstrip(" ")[:1] or " ") for text in texts]
        self.shape = np.unique(categories, return_inverse=True)[1]
        """For each token, the class of its first character: a capital, a small letter, a digit and so on."""
        pairs = [
            (bare, base.index[space + token])
            for bare, token in enumerate(base.tokens)
            if categories[bare].startswith("L") and space + token in base.index
        ]
        variants = np.array(pairs, np.int64).reshape(-1, 2)
        self._variants = variants[usable[variants].all(axis=1)]

    def level_variants(self, values: Array) -> bool:
        """Raise each token to its variant's value, unless that one is required. Returns whether any rose."""
        pairs = values[self._variants]
        uneven = (pairs[:, 0] != pairs[:, 1]) & np.isfinite(pairs).all(axis=1)
        np.maximum.at(values, self._variants[uneven], pairs[uneven].max(axis=1, keepdims=True))
        return bool(uneven.any())


class UnseenPrior:
    """How much the base's tokens that the data lacks will be used on unseen text.

    Good-Turing: together they will be used about as much as the tokens of a single document were. That is estimated for
    each class of token, and shared within it by rank, since earlier merges were commoner in the base's own data.
    """

    def __init__(self, base: BaseBpe, copying: Copying | None, by_script: bool) -> None:
        n_tokens = len(base.tokens)
        self._by_rank = 1 / (np.arange(n_tokens) + 1000.0)
        self._floor = np.zeros(n_tokens)
        self._classes = copying.shape if copying else np.zeros(n_tokens, np.int64)
        self._pooled = 0.1 if copying or by_script else 1.0
        if by_script:
            names = [_script(bytes_of_token(token, base.byte_level)) for token in base.tokens]
            scripts = np.unique(["", *names], return_inverse=True)[1][1:]
            self._classes = np.where(scripts > 0, self._classes.max() + scripts, self._classes)
            for script in range(1, scripts.max() + 1):
                members = np.flatnonzero(scripts == script)
                by_rank = 1 / (np.arange(len(members)) + 100.0)
                self._floor[members] = _FOREIGN_SHARE * min(len(members) / _FULL_SCRIPT, 1) * by_rank / by_rank.sum()

    def expected(self, weight: Array, rare: Array) -> Array:
        """Each token's expected priced uses, if unseen. `rare` picks the tokens of at most one document."""
        total = max(weight[rare].sum(), 1e-6)
        overall = total / max(self._by_rank[rare].sum(), 1e-6)
        seen, prior = (np.bincount(self._classes, each * rare)[self._classes] for each in (weight, self._by_rank))
        pooled = self._pooled if seen.any() else 1.0
        by_class = (1 - pooled) * seen / np.maximum(prior, 1e-6) + pooled * overall
        return self._by_rank * by_class + self._floor * total


def _script(token: bytes) -> str:
    """The script of a token's first letter beyond ASCII; "" if it has none."""
    if token.isascii():
        return ""
    return next(filter(None, map(_script_of, token.decode(errors="replace"))), "")


@functools.cache
def _script_of(character: str) -> str:
    if character == "\ufffd":
        return "part of a character"
    if character.isascii() or unicodedata.category(character)[0] not in "LM":
        return ""
    return unicodedata.name(character, "OTHER").split()[0]
