"""Decide how much of a corpus is mined, how much is sampled and how much only counted, and replay it accordingly."""

from __future__ import annotations

import math
from dataclasses import dataclass

from vocabx_hf.corpus.shelf import Shelf
from vocabx_hf.vocabulary.base import Base
from vocabx_hf.vocabulary.estimator import Estimator
from vocabx_hf.vocabulary.lattice import Layout
from vocabx_hf.vocabulary.miners import MINERS, mine
from vocabx_hf.vocabulary.overflow import Overflow
from vocabx_hf.vocabulary.replay import Replayer

# The tree of repeats stays near one size if a repeat needs one more document for each so many bytes.
_BYTES_PER_DOCUMENT = 24 << 20
_MAX_SAMPLE_BLOCKS = 12


@dataclass(frozen=True)
class Effort:
    """Settings that users need not know of. The benchmarks' ablations and the tests change them."""

    miners: tuple[str, ...] = MINERS
    mined_bytes: int = 64 << 20
    """Every new token is spelt somewhere in this much of the corpus. The rest is counted."""
    sampled_from_bytes: int = 32 << 20
    sample_share: float = 0.1
    min_sample_gain: float = 20
    """Rounds are estimated until a token at the threshold would save fewer tokens than this in the sample."""


class Survey:
    def __init__(self, documents: Shelf, layout: Layout, base: Base, min_documents: int, effort: Effort) -> None:
        self.effort = effort
        mined, rest = documents.split(effort.mined_bytes)
        self.lattice = layout.lattice(mined)
        n_long = min(1 + mined.n_bytes // _BYTES_PER_DOCUMENT, len(mined))
        self.candidates = mine(self.lattice, max(min_documents, n_long))
        overflow = Overflow(rest, layout, self.lattice, self.candidates, base) if len(rest) else None
        self.replayer = Replayer(self.lattice, self.candidates, overflow)
        self.estimator = None
        if overflow or documents.n_bytes >= effort.sampled_from_bytes:
            n_blocks = min(math.ceil(effort.sample_share * self.replayer.n_blocks), _MAX_SAMPLE_BLOCKS)
            self.estimator = Estimator(self.lattice, self.candidates, overflow, min(n_blocks, len(self.lattice.blocks)))
