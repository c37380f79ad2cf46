"""The tokens within words: which of the base's stay, and the new subwords. They split what the macros leave."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from vocabx_hf.corpus.documents import SAMPLE_BYTES
from vocabx_hf.tokenizer.loading import untruncated
from vocabx_hf.vocabulary.bpe.encode import Strings, TokenSequences
from vocabx_hf.vocabulary.bpe.prior import Copying, UnseenPrior
from vocabx_hf.vocabulary.bpe.train import MergeLimits, Merges, describe_tokens, learn_merges
from vocabx_hf.vocabulary.kernels import Array, hash_strings
from vocabx_hf.vocabulary.lattice.build import Lattice
from vocabx_hf.vocabulary.lattice.usage import Usage, pretoken_usage
from vocabx_hf.vocabulary.methods import MethodInput

# As in `MergeLimits`.
_SUBWORD_DISCOUNT = 0.8


class Words:
    def __init__(self, inputs: MethodInput, lattice: Lattice, on_pretoken: Array, vetoed: Array) -> None:
        """The masks are of positions: those at which the base's words start, and those whose words get no subwords."""
        base, merge_tree = inputs.base, inputs.merge_tree
        self._inputs = inputs
        self._copying = Copying(base, merge_tree.usable) if inputs.budget.copies else None
        self._prior = UnseenPrior(base, self._copying, by_script=inputs.budget.is_for_training)
        self.token_bytes = describe_tokens(base.tokens, base.byte_level)
        self.taken = np.union1d(self.token_bytes.hash, hash_strings([text.encode() for text in inputs.decisions])[0])
        """The hashes of the strings that are tokens already."""
        self._top_price = lattice.price.max(initial=0)
        self.least_price = float(lattice.price.min(where=lattice.price > 0, initial=lattice.price.max(initial=1)))

        strings = list(map(base.to_token_string, lattice.pretokens))
        self._pretokens = Strings(base, strings)
        self._whole = np.array([base.index.get(string, -1) for string in strings], np.int32)
        self._is_decision = np.array([word in inputs.decisions for word in lattice.pretokens], bool)
        self._frozen = self._is_decision | (pretoken_usage(lattice, on_pretoken & vetoed).n_documents > 0)
        if inputs.barred:
            self._frozen |= np.array([any(text in word for text in inputs.barred) for word in lattice.pretokens], bool)
        self._unpruned, _ = self._pretokens.encode(merge_tree.usable, self._whole)
        _, self._n_documents_at_start = merge_tree.usage(self._unpruned, pretoken_usage(lattice, on_pretoken))

        self.values = np.zeros(len(base.tokens))
        """What each of the base's tokens is expected to save."""
        self.kept = merge_tree.usable
        self.adopt(np.zeros(0), self._unpruned)

    @property
    def are_all_free(self) -> bool:
        """Whether every word may get subwords."""
        return not self._frozen.any()

    def revalue(self, usage: Usage) -> None:
        tree = self._inputs.merge_tree
        weight, n_documents = tree.usage(self._unpruned, usage)
        at_start = self._n_documents_at_start
        self.values = tree.values(weight, n_documents, at_start, self.least_price, self._prior, self._copying)

    def learn_subwords(self, usage: Usage, threshold: float, limit: int, barred: Sequence[Array]) -> Merges:
        """Merges that go on from where the base's stop. A word seen once may recur, but is too rare to train."""
        budget = self._inputs.budget
        min_documents = budget.min_examples if budget.is_for_training else 1
        rule = MergeLimits(limit, threshold, min_documents, _SUBWORD_DISCOUNT)
        pretokens, _ = self._pretokens.encode(self.kept, self._whole)
        frozen = np.repeat(self._frozen, np.diff(pretokens.starts))
        return learn_merges(pretokens, usage, frozen, self.token_bytes, np.concatenate((self.taken, *barred)), rule)

    def adopt(self, subword_gains: Array, encoded: TokenSequences) -> None:
        self.subword_gains = subword_gains
        self.pretoken_costs = np.where(self._is_decision, 1, np.diff(encoded.starts))

    def n_needed(self, usage: Usage, allowed_loss: float) -> int:
        """The fewest base tokens at which pruning is expected to lose no more than this.

        Leave one out: a token that just one example uses stands for those that the next example will, so the loss is
        the use of such tokens that would have been pruned had their example been missing.
        """
        tree = self._inputs.merge_tree
        weight, n_documents = tree.usage(self._unpruned, usage)
        if_unseen = self._prior.expected(weight, tree.usable & (n_documents <= 1))
        used = np.flatnonzero((weight > 0) & np.isfinite(self.values))
        values = np.where(n_documents <= 1, if_unseen, self.values)[used]
        order = np.argsort(values, kind="stable")
        # One more such token is assumed than was seen, so that a tiny corpus proves nothing.
        lost = np.cumsum(weight[used][order]) + self._top_price
        n_lost = int(np.searchsorted(lost, allowed_loss, side="right"))
        if n_lost == len(used) > 0:
            return 0
        return int((self.values >= (values[order[n_lost - 1]] if n_lost else 0)).sum())

    def keep_best(self, room: int) -> None:
        """The tokens of the training text come above all others, even where a macro hides them.

        Where a runtime ignores the macros, that text then still gets the base's own split. In a vocabulary that they
        would mostly fill, unseen text needs the room more.
        """
        tree, values = self._inputs.merge_tree, self.values
        used = tree.with_ancestors(self._in_base_split | (self._n_documents_at_start > 0))
        if used.sum() <= room / 2:
            values = values + used * (values.max(where=np.isfinite(values), initial=0) + 1)
        self.kept = tree.best(values, room)

    @cached_property
    def _in_base_split(self) -> Array:
        """A mask of the tokens that the base gives a sample. The lattice lacks those in decisions and across edges."""
        base = self._inputs.base
        used = np.zeros(len(base.tokens), bool)
        if self._inputs.decisions:
            texts = [document.text[:SAMPLE_BYTES] for document in self._inputs.documents.head()]
            encodings = untruncated(base.tokenizer).encode_batch_fast(texts, add_special_tokens=False)
            tokens = map(base.tokenizer.id_to_token, {i for encoding in encodings for i in encoding.ids})
            used[[base.index[token] for token in tokens if token in base.index]] = True
        return used
