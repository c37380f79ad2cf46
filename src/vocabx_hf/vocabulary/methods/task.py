"""What a reference method works from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vocabx_hf.corpus.shelf import Shelf
from vocabx_hf.options import Options
from vocabx_hf.vocabulary.base import Base
from vocabx_hf.vocabulary.choice import Budget
from vocabx_hf.vocabulary.hashing import hash_strings
from vocabx_hf.vocabulary.jit import Array
from vocabx_hf.vocabulary.lattice import Layout
from vocabx_hf.vocabulary.merging import Rule
from vocabx_hf.vocabulary.methods.counting import Counts, count
from vocabx_hf.vocabulary.pruning import Ancestry
from vocabx_hf.vocabulary.spelling import FALLBACK_BYTE


@dataclass(frozen=True)
class Task:
    documents: Shelf
    new_layout: Callable[[str], Layout]
    """Given the pattern that finds words. Cuts, added tokens and private strings are already left out."""
    base: Base
    ancestry: Ancestry
    budget: Budget
    options: Options

    def count(self, joins: Callable[[str], object] | None = None, pattern: str | None = None) -> Counts:
        return count(self.documents, self.new_layout(pattern or self.base.pattern), joins)

    @property
    def n_rows(self) -> int:
        """The rows that the method gives out, required tokens included."""
        return self.budget.n_rows - self.budget.n_rows_set_aside

    @property
    def n_free(self) -> int:
        return self.n_rows - int(self.ancestry.required.sum())

    def rule(self, limit: int, as_macro: bool) -> Rule:
        """Plain frequency, as in the papers. A pair needs as many rows as the preset asks of a macro or a subword."""
        return Rule(limit, 1, self.budget.min_documents if as_macro or self.budget.teachable else 1)

    @property
    def reserved(self) -> Array:
        """The hashes of the strings that no merge may spell."""
        names = [token["content"] for token in self.base.added]
        names += [] if self.base.byte_level else filter(FALLBACK_BYTE.fullmatch, self.base.tokens)
        return np.unique(hash_strings([name.encode() for name in names])[0])
