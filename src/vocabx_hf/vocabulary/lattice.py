"""Lay the corpus out as integer arrays, with one position for each place where a macro may start.

Knowing the base's step at every position lets selection replay the shipped tokenizer without running it.
"""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import regex

from vocabx_hf.corpus.document import Document
from vocabx_hf.corpus.free_text import free_spans
from vocabx_hf.corpus.privacy import private_spans
from vocabx_hf.corpus.protect import Finding, answer_values
from vocabx_hf.corpus.shelf import Shelf
from vocabx_hf.options import Options
from vocabx_hf.progress import track
from vocabx_hf.vocabulary.atoms import Atomiser, Steps
from vocabx_hf.vocabulary.base import Base
from vocabx_hf.vocabulary.cuts import Cuts
from vocabx_hf.vocabulary.jit import Array

# Marks on positions.
COPIED = 1  # in a copied value of an answer
SOURCE = 2  # in the prompt's text that such a value is copied from
WALL = 4  # an answer starts or ends here
HOLDS_WALL = 8  # the same, but inside this atom
ANSWER = 16  # in an answer; marked under `safe` only, as is the next
FREE = 32  # in free text that the model writes

# A corpus of a few long rows counts as about this many documents, of at least this length.
_FEW_DOCUMENTS, _MIN_DOCUMENT_LENGTH = 64, 4_000
_N_BLOCKS, _MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 40, 1 << 16, 2 << 20
_MAX_COPY_DISTANCE = 100_000


class Block(NamedTuple):
    """Some whole rows, as arrays by position."""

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
    pieces: list[str]
    steps: Steps

    def text(self, position: int, n_atoms: int) -> str:
        return "".join(map(self.atoms.__getitem__, self.atom[position : position + n_atoms].tolist()))


class Layout:
    """Turns rows into blocks. `n_bytes` is the size of the whole corpus."""

    def __init__(
        self, base: Base, cuts: Cuts, findings: Sequence[Finding], options: Options, n_bytes: int, atomiser: Atomiser
    ) -> None:
        self.atomiser = atomiser
        self.decision_uses: Counter[str] = Counter()
        """A decision is always one token, so it is counted here and has no position."""
        self._base, self._cuts, self._options = base, cuts, options
        self._cut_pattern = regex.compile(cuts.pattern) if cuts.pattern else None
        self._kinds = {finding.key: finding.kind for finding in findings}
        self._copied_keys = {finding.key for finding in findings if finding.kind == "copy"}
        self._document_length = max(n_bytes // _FEW_DOCUMENTS, _MIN_DOCUMENT_LENGTH)
        self._block_bytes = min(max(n_bytes // _N_BLOCKS, _MIN_BLOCK_BYTES), _MAX_BLOCK_BYTES)
        self._n_documents = 0

    def lattice(self, documents: Shelf) -> Lattice:
        blocks = list(self.blocks(documents))
        edges = accumulate((len(block.atom) for block in blocks), initial=0)
        slices = [slice(*pair) for pair in pairwise(edges)]
        whole = Block(*map(np.concatenate, zip(*blocks, strict=True)))
        return Lattice(*whole, slices, self.atomiser.atoms[:], self.atomiser.pieces, self.atomiser.steps)

    def blocks(self, documents: Shelf, guarded: bool = True) -> Iterator[Block]:
        """Text that is only counted, and gives no token its spelling, need not be `guarded` by marks and privacy."""
        batches = documents.batches(self._block_bytes)
        for batch in track(batches, "Cutting text" if guarded else "Counting", len(batches)):
            yield self._block([document.map(self._base.normalise) for document in batch], guarded)

    def _block(self, documents: list[Document], guarded: bool) -> Block:
        texts = [document.text for document in documents]
        rows = list(accumulate((len(text) + 1 for text in texts), initial=0))
        stretches = array("q")
        for text, row in zip(texts, rows, strict=False):
            for start, end in self.stretches(text, guarded):
                if self._cuts.decisions and text[start:end] in self._cuts.decisions:
                    self.decision_uses[text[start:end]] += 1
                else:
                    stretches.extend((row + start, row + end))
        atom, step, offset = self.atomiser.cut("\n".join(texts), np.array(stretches).reshape(-1, 2))

        parts = [
            (row + start, self._options.prices.of(field))
            for document, row in zip(documents, rows, strict=False)
            for field, start, _ in document.spans()
        ]
        price = _spread(np.array([price for _, price in parts], np.float32), [start for start, _ in parts], offset)
        starts = [at for row, next_row in pairwise(rows) for at in range(row, next_row, self._document_length)]
        numbers = _spread(np.arange(len(starts), dtype=np.int32) + self._n_documents, starts, offset)
        self._n_documents += len(starts)
        marks = np.zeros(len(atom), np.uint8)
        if guarded and len(atom):
            self._mark(marks, documents, rows, offset, np.where(atom == 0, offset, np.roll(offset, -1)))
        return Block(atom, step, price, numbers, marks)

    def stretches(self, text: str, guarded: bool) -> Iterator[tuple[int, int]]:
        """The spans between added tokens and cuts. Private strings are left out, so nothing is learnt from them."""
        private = private_spans(text, self._options.preset) if guarded else []
        hidden = [(start - (text[start - 1 : start] == " "), end) for start, end in reversed(private)]
        start = 0
        for end, resume in [*(match.span() for match in self._base.added_pattern.finditer(text)), (len(text), 0)]:
            cuts = self._cut_pattern.finditer(text[start:end]) if self._cut_pattern else ()
            for left, right in pairwise([start, *(start + at for match in cuts for at in match.span()), end]):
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

    def _mark(self, marks: Array, documents: list[Document], rows: list[int], starts: Array, ends: Array) -> None:
        spans: dict[int, list[tuple[int, int]]] = {COPIED: [], SOURCE: [], ANSWER: [], FREE: []}
        walls = []
        if self._options.preset == "safe":
            free = free_spans(documents, self._kinds, self._base.added_pattern)
            for mark, found in ((ANSWER, [document.answers() for document in documents]), (FREE, free)):
                spans[mark] = [(row + a, row + b) for row, each in zip(rows, found, strict=False) for a, b in each]
        for document, row in zip(documents, rows, strict=False):
            walls += [row + edge for answer in document.answers() for edge in answer]
            text = document.text
            for origin, value in answer_values(document, self._base.added_pattern) if self._copied_keys else ():
                if value.key in self._copied_keys and value.text:
                    limit = origin or value.start
                    source = text.rfind(value.text, max(limit - _MAX_COPY_DISTANCE, 0), limit)
                    for mark, at in ((COPIED, origin + value.start), (SOURCE, source)):
                        if at >= 0:
                            spans[mark].append((row + at, row + at + len(value.text)))

        for mark, marked in spans.items():
            if marked:
                lefts, rights = np.array(marked).T
                depth = np.zeros(len(marks) + 1, np.int32)
                np.add.at(depth, np.searchsorted(ends, lefts, side="right"), 1)
                np.add.at(depth, np.searchsorted(starts, rights), -1)
                marks[np.cumsum(depth[:-1]) > 0] |= mark
        wall = np.array(walls, np.int32)
        holder = np.maximum(np.searchsorted(starts, wall, side="right") - 1, 0)
        marks[holder[wall == starts[holder]]] |= WALL
        marks[holder[(wall > starts[holder]) & (wall < ends[holder])]] |= HOLDS_WALL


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
