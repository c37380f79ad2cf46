"""Value each of the base's tokens, so that it can compete with the new ones."""

from collections.abc import Iterable

import numpy as np
import regex

from vocabx_hf.tokenizer.base import BaseBpe
from vocabx_hf.tokenizer.byte_level import byte_tokens
from vocabx_hf.vocabulary.bpe.encode import Strings, TokenSequences
from vocabx_hf.vocabulary.bpe.prior import Copying, UnseenPrior
from vocabx_hf.vocabulary.kernels import Array, compiled
from vocabx_hf.vocabulary.lattice.usage import Usage, distinct_documents


class MergeTree:
    """How the base builds each token, which tokens are usable at all, and which must stay.

    BPE builds a token in the same way wherever it occurs. So text keeps the base's tokens as long as each
    kept token's two parents are kept too.
    """

    def __init__(self, base: BaseBpe) -> None:
        self._index = base.index
        n_tokens = len(base.tokens)
        encoded, last_merges = Strings(base, base.tokens).encode(np.ones(n_tokens, bool))
        reachable = np.diff(encoded.starts) == 1
        merged = reachable & (last_merges >= 0)
        self.parents = np.full((n_tokens, 2), -1, np.int32)
        self.parents[merged] = base.merges[last_merges[merged], :2]
        self.longest_first = np.argsort([-len(token) for token in base.tokens], kind="stable")

        # Our file looks a whole pre-token up before it merges. A base that does not would never write a token
        # that its merges cannot reach, so such a token must go.
        self._reachable = reachable | bool(base.spec["model"].get("ignore_merges"))
        required = {*byte_tokens(base.byte_level), *base.named}
        required |= {token["content"] for token in base.added}
        if not base.byte_level:
            whole = regex.compile(base.pattern).fullmatch
            self._reachable &= [whole(token.replace("▁", " ")) is not None for token in base.tokens]
            required |= {"▁", *map(chr, range(128))} - {" "}
            required |= {run for run in base.whitespace_runs if "▁" not in run}
        self.n_added_outside = len({token["content"] for token in base.added} - base.index.keys())

        self._always_required = required
        self.require([])

    def require(self, tokens: Iterable[str]) -> None:
        """Keep bytes, added and named tokens, and those of these that the base has, with their ancestors."""
        ids = [self._index[token] for token in {*tokens, *self._always_required} if token in self._index]
        self.required = self.with_ancestors(np.isin(np.arange(len(self.parents)), ids))
        self.usable = self.with_ancestors(self._reachable | self.required)

    def with_ancestors(self, mask: Array) -> Array:
        return self.raise_parents(mask.astype(float)) > 0

    def raise_parents(self, values: Array) -> Array:
        """Make each token worth at least as much as any token built from it."""
        _raise_parents(values, self.parents, self.longest_first)
        return values

    def usage(self, encoded: TokenSequences, pretokens: Usage) -> tuple[Array, Array]:
        """The priced uses of each token, counting those on the way to a larger one, and in how many documents."""
        return _token_usage(encoded, pretokens, self.parents, self.longest_first)

    def values(
        self,
        weight: Array,
        n_documents: Array,
        n_documents_at_start: Array,
        least_price: float,
        prior: UnseenPrior,
        copying: Copying | None = None,
    ) -> Array:
        """What each token is expected to save on unseen text: one token each time that its merge applies."""
        values = weight * np.maximum(n_documents - 0.5, 0) / np.maximum(n_documents, 1)
        values += prior.expected(weight, self.usable & (n_documents <= 1))
        # A word that macros cover wherever it was seen will still turn up in new company.
        values += 0.3 * least_price * np.log1p(n_documents_at_start)
        values[~self.usable] = -1
        values[self.required] = np.inf
        self.raise_parents(values)
        while copying and copying.level_variants(values):
            self.raise_parents(values)
        return values

    def best(self, values: Array, vocab_size: int) -> Array:
        """A mask of the most valuable tokens. Among equals, parents come before their children."""
        shortest_first = self.longest_first[::-1]
        ranked = shortest_first[np.argsort(-values[shortest_first], kind="stable")]
        kept = np.zeros(len(values), bool)
        kept[ranked[:vocab_size]] = True
        return kept & self.usable


@compiled
def _raise_parents(values: Array, parents: Array, longest_first: Array) -> None:
    for token in longest_first:
        for parent in parents[token]:
            if parent >= 0:
                values[parent] = max(values[parent], values[token])


def token_usage(encoded: TokenSequences, pretokens: Usage, n_tokens: int) -> tuple[Array, Array]:
    """(priced uses, documents) of each token, where it occurs in the segmentation itself."""
    return _token_usage(encoded, pretokens, np.zeros((n_tokens, 2), np.int32), np.zeros(0, np.int64))


@compiled
def _token_usage(encoded: TokenSequences, pretokens: Usage, parents: Array, handed_down: Array) -> tuple[Array, Array]:
    """The tokens in `handed_down` pass theirs on to their parents."""
    weight = np.zeros(len(parents))
    n_documents = np.zeros(len(parents))
    sketch = np.zeros(len(parents), np.uint64)
    for pretoken in range(len(pretokens.weight)):
        for token in encoded.tokens[encoded.starts[pretoken] : encoded.starts[pretoken + 1]]:
            weight[token] += pretokens.weight[pretoken]
            n_documents[token] += pretokens.n_documents[pretoken]
            sketch[token] |= pretokens.sketch[pretoken]
    for token in handed_down:
        for parent in parents[token]:
            if parent >= 0:
                weight[parent] += weight[token]
                n_documents[parent] += n_documents[token]
                sketch[parent] |= sketch[token]
    for token in range(len(parents)):
        n_documents[token] = distinct_documents(n_documents[token], sketch[token])
    return weight, n_documents
