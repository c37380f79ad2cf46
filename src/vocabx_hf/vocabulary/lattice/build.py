"""Lay the corpus out as integer arrays, with one position for each place where a macro may start.

Knowing the base's step at every position lets selection simulate the new tokenizer without running it.
"""

from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import regex

from vocabx_hf.corpus.documents import Document, DocumentStore
from vocabx_hf.options import VocabXConfig
from vocabx_hf.progress import track
from vocabx_hf.protection.boundaries import ForcedBoundaries
from vocabx_hf.protection.pii import private_spans
from vocabx_hf.tokenizer.base import BaseBpe
from vocabx_hf.vocabulary.kernels import Array
from vocabx_hf.vocabulary.lattice.atoms import Atomiser, Steps
from vocabx_hf.vocabulary.lattice.marks import MARK_TYPE, SpanTagger

# A corpus of a few long examples counts as about this many documents, of at least this length.
_FEW_DOCUMENTS = 64
_MIN_DOCUMENT_LENGTH = 4_000
# Threads and samples take whole blocks, so there should be many. A tiny one is slow, and a huge one takes memory.
_N_BLOCKS = 40
_MIN_BLOCK_BYTES = 1 << 16
_MAX_BLOCK_BYTES = 2 << 20


class Block(NamedTuple):
    """Some whole examples, as arrays by position."""

    atom: Array
    step: Array
    price: Array
    document: Array
    marks: Array


@dataclass(frozen=True)
class Lattice:
    """Blocks laid end to end."""

    atom: Array
    step: Array
    price: Array
    document: Array
    marks: Array
    blocks: list[slice]
    atoms: list[str]
    pretokens: list[str]
    steps: Steps

    def text(self, position: int, n_atoms: int) -> str:
        return "".join(map(self.atoms.__getitem__, self.atom[position : position + n_atoms].tolist()))


class LatticeBuilder:
    """Turns examples into blocks. `n_bytes` is the size of the whole corpus."""

    def __init__(
        self,
        base: BaseBpe,
        boundaries: ForcedBoundaries,
        marker: SpanTagger,
        config: VocabXConfig,
        n_bytes: int,
        atomiser: Atomiser,
    ) -> None:
        self.atomiser = atomiser
        self.decision_uses: Counter[str] = Counter()
        """A decision is always one token, so it is counted here and has no position."""
        self._base, self._boundaries, self._config = base, boundaries, config
        self._boundary_pattern = regex.compile(boundaries.pattern) if boundaries.pattern else None
        self._marker = marker
        self._document_length = max(n_bytes // _FEW_DOCUMENTS, _MIN_DOCUMENT_LENGTH)
        self._block_bytes = min(max(n_bytes // _N_BLOCKS, _MIN_BLOCK_BYTES), _MAX_BLOCK_BYTES)
        self._n_documents = 0

    def lattice(self, documents: DocumentStore) -> Lattice:
        blocks = list(self.blocks(documents))
        edges = accumulate((len(block.atom) for block in blocks), initial=0)
        slices = [slice(*pair) for pair in pairwise(edges)]
        whole = Block(*map(np.concatenate, zip(*blocks, strict=True)))
        return Lattice(*whole, slices, self.atomiser.atoms[:], self.atomiser.pretokens, self.atomiser.steps)

    def blocks(self, documents: DocumentStore, guarded: bool = True) -> Iterator[Block]:
        """Text that is only counted, and that no candidate comes from, need not be `guarded` by marks and privacy."""
        batches = documents.batches(self._block_bytes)
        for batch in track(batches, "Indexing text" if guarded else "Counting", len(batches)):
            yield self._block([document.map(self._base.normalise) for document in batch], guarded)

    def _block(self, documents: list[Document], guarded: bool) -> Block:
        texts = [document.text for document in documents]
        origins = list(accumulate((len(text) + 1 for text in texts), initial=0))
        segments = array("q")
        for text, origin in zip(texts, origins, strict=False):
            for start, end in self.segments(text, guarded):
                if self._boundaries.decisions and text[start:end] in self._boundaries.decisions:
                    self.decision_uses[text[start:end]] += 1
                else:
                    segments.extend((origin + start, origin + end))
        atom, step, offset = self.atomiser.cut("\n".join(texts), np.array(segments).reshape(-1, 2))

        parts = [
            (origin + start, self._config.prices.of(role))
            for document, origin in zip(documents, origins, strict=False)
            for role, start, _ in document.spans()
        ]
        price = _spread(np.array([price for _, price in parts], np.float32), [start for start, _ in parts], offset)
        starts = [at for start, end in pairwise(origins) for at in range(start, end, self._document_length)]
        numbers = _spread(np.arange(len(starts), dtype=np.int32) + self._n_documents, starts, offset)
        self._n_documents += len(starts)
        marks = np.zeros(len(atom), MARK_TYPE)
        if guarded and len(atom):
            marks = self._marker.marks(documents, origins, offset, np.where(atom == 0, offset, np.roll(offset, -1)))
        return Block(atom, step, price, numbers, marks)

    def segments(self, text: str, guarded: bool) -> Iterator[tuple[int, int]]:
        """The spans between added tokens and forced boundaries. With `guarded`, private strings are left out."""
        private = private_spans(text, self._config.resolved_preset.is_for_training) if guarded else []
        hidden = [(start - (text[start - 1 : start] == " "), end) for start, end in reversed(private)]
        start = 0
        for end, resume in [*(match.span() for match in self._base.added_pattern.finditer(text)), (len(text), 0)]:
            boundaries = self._boundary_pattern.finditer(text[start:end]) if self._boundary_pattern else ()
            for left, right in pairwise([start, *(start + at for match in boundaries for at in match.span()), end]):
                while hidden and hidden[-1][0] < right:
                    if left < hidden[-1][0]:
                        yield left, hidden[-1][0]
                    left = max(left, hidden[-1][1])
                    if left > right:
                        break
                    hidden.pop()
                if left < right:
                    yield left, right
            start = resume


def _spread(values: Array, starts: list[int], offset: Array) -> Array:
    """For each offset, the value of the last start at or before it."""
    return np.repeat(values, np.diff(np.searchsorted(offset, np.array(starts, np.int32)), append=len(offset)))


def gather(starts: Array, members: Array) -> Array:
    """The indices of the slices `starts[m]:starts[m + 1]`, for each member in turn.

    >>> gather(np.array([0, 2, 3]), np.array([1, 0])).tolist()
    [2, 0, 1]
    """
    lengths = np.diff(starts)[members]
    ends = np.cumsum(lengths)
    return np.repeat(starts[members] - (ends - lengths), lengths) + np.arange(lengths.sum())
