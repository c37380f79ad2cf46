"""Lay the corpus out as integer arrays, with one position for each place where a macro may start.

The text between two such places is an *atom*. Where no macro matches, the tokenizer takes a *step*: one or
more matches of the base's pattern (*pieces*), up to the next such place. Knowing the step at every position
lets selection replay the shipped tokenizer without running it.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, pairwise

import numpy as np
import regex

from vocabx_hf.corpus.document import Document
from vocabx_hf.corpus.privacy import private_spans
from vocabx_hf.corpus.protect import Finding, answer_values
from vocabx_hf.options import Options
from vocabx_hf.progress import track
from vocabx_hf.vocabulary.base import Base
from vocabx_hf.vocabulary.cuts import Cuts
from vocabx_hf.vocabulary.jit import Array
from vocabx_hf.vocabulary.patterns import NEVER

# Marks on positions.
COPIED = 1  # in a copied value of an answer
SOURCE = 2  # in the prompt's text that such a value is copied from
WALL = 4  # an answer starts or ends here
HOLDS_WALL = 8  # the same, but inside this atom

# Base patterns start afresh after a word, so text is taken a word at a time and each is analysed once.
_CHUNK = regex.compile(r"\P{L}++[\p{L}\p{M}]*+|[\p{L}\p{M}]++")
# A step is looked up from every atom in it, so an endless run of punctuation would take quadratic time.
_MAX_STEP_ATOMS = 128
# A corpus of a few long rows counts as about this many documents, of at least this length.
_FEW_DOCUMENTS, _MIN_DOCUMENT_LENGTH = 64, 4_000


@dataclass(frozen=True)
class Lattice:
    """Arrays by position. Atom 0 ends each stretch of text that no token may leave."""

    atom: Array
    step: Array
    stride: Array
    """The number of atoms in the step."""
    price: Array
    document: Array
    marks: Array
    atoms: list[str]
    pieces: list[str]
    step_starts: Array
    step_pieces: Array
    """Step `s` is `step_pieces[step_starts[s]:step_starts[s + 1]]`."""
    decision_uses: Counter[str]
    """A decision is always one token, so it is counted here and has no position."""

    def text(self, position: int, n_atoms: int) -> str:
        return "".join(map(self.atoms.__getitem__, self.atom[position : position + n_atoms].tolist()))


def _numbering(*first: object) -> defaultdict:
    """A dict that gives each new key the next number."""
    numbers: defaultdict = defaultdict(count().__next__)
    for key in first:
        numbers[key]
    return numbers


def build_lattice(
    documents: Sequence[Document],
    base: Base,
    cuts: Cuts,
    findings: Sequence[Finding],
    boundary: str,
    options: Options,
) -> Lattice:
    """`documents` are normalised already."""
    cut_pattern = regex.compile(cuts.pattern or NEVER)
    chunks = _numbering("")
    chunk_ids = array("i")
    decision_uses: Counter[str] = Counter()
    stretch_starts, row_starts = array("q"), [0]
    for document in track(documents, "Cutting text", len(documents)):
        text = document.text
        for start, end in _stretches(text, base, cut_pattern, options.preset):
            if (stretch := text[start:end]) in cuts.decisions:
                decision_uses[stretch] += 1
            else:
                chunk_ids.extend(map(chunks.__getitem__, _CHUNK.findall(stretch)))
                chunk_ids.append(0)
                stretch_starts.append(row_starts[-1] + start)
        row_starts.append(row_starts[-1] + len(text) + 1)

    table, chunk_starts, atoms, steps, pieces = _analyse(list(chunks), base.pattern, boundary)
    atom, step, stride = table[gather(chunk_starts, np.frombuffer(chunk_ids, np.int32))].T.copy()
    widths = np.array([len(text) for text in atoms], np.int32)[atom]
    offset = _offsets(atom, widths, np.frombuffer(stretch_starts, np.int64))

    parts = [
        (row + start, options.prices.of(field))
        for document, row in zip(documents, row_starts, strict=False)
        for field, start, _ in document.spans()
    ]
    prices = np.array([price for _, price in parts], np.float32)
    price = prices[np.searchsorted([start for start, _ in parts], offset, side="right") - 1]
    block = max(row_starts[-1] // _FEW_DOCUMENTS, _MIN_DOCUMENT_LENGTH)
    document_starts = [at for row, next_row in pairwise(row_starts) for at in range(row, next_row, block)]
    numbers = (np.searchsorted(document_starts, offset, side="right") - 1).astype(np.int32)
    marks = _marks(documents, row_starts, offset, widths, base, findings)
    step_starts = np.cumsum([0, *map(len, steps)])
    step_pieces = np.array([piece for members in steps for piece in members], np.int32)
    return Lattice(atom, step, stride, price, numbers, marks, atoms, pieces, step_starts, step_pieces, decision_uses)


def gather(starts: Array, members: Array) -> Array:
    """The indices of the slices `starts[m]:starts[m + 1]`, for each member in turn.

    >>> gather(np.array([0, 2, 3]), np.array([1, 0])).tolist()
    [2, 0, 1]
    """
    lengths = np.diff(starts)[members]
    ends = np.cumsum(lengths)
    return np.repeat(starts[members] - (ends - lengths), lengths) + np.arange(lengths.sum())


def _stretches(text: str, base: Base, cut_pattern: regex.Pattern[str], preset: str) -> Iterator[tuple[int, int]]:
    """The spans between added tokens and cuts. Private strings are left out, so nothing is learnt from them."""
    hidden = [(start - (text[start - 1 : start] == " "), end) for start, end in private_spans(text, preset)]
    hidden.reverse()
    start = 0
    for end, resume in [*(match.span() for match in base.added_pattern.finditer(text)), (len(text), 0)]:
        cut_at = [start + at for match in cut_pattern.finditer(text[start:end]) for at in match.span()]
        for left, right in pairwise([start, *cut_at, end]):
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


def _analyse(
    chunks: list[str], pattern: str, boundary: str
) -> tuple[Array, Array, list[str], list[tuple[int, ...]], list[str]]:
    """Rows of (atom, step, stride) for all chunks, where each chunk's rows start, and what the numbers mean."""
    find_places, search = regex.compile(boundary).finditer, regex.compile(pattern).search
    atoms, steps, pieces = _numbering(""), _numbering(()), _numbering()
    table, starts = array("i", (0, 0, 1)), [0, 1]
    for chunk in chunks[1:]:
        places = [0, *(match.start() for match in find_places(chunk, 1))]
        n_atoms = len(places) - 1
        for i in range(n_atoms):
            at, limit, j = places[i], places[min(i + _MAX_STEP_ATOMS, n_atoms)], i + 1
            members = []
            while at != places[j]:
                match = search(chunk, at, limit)
                end = limit if match is None else match.start() if match.start() > at else max(match.end(), at + 1)
                members.append(pieces[chunk[at:end]])
                at, j = end, bisect_left(places, end, j)
            table.extend((atoms[chunk[places[i] : places[i + 1]]], steps[tuple(members)], j - i))
        starts.append(starts[-1] + n_atoms)
    return (
        np.frombuffer(table, np.int32).reshape(-1, 3),
        np.array(starts),
        list(atoms),
        list(steps),
        list(pieces),
    )


def _offsets(atom: Array, widths: Array, stretch_starts: Array) -> Array:
    """Where each position stands in the rows laid end to end, in characters."""
    before = np.cumsum(widths, dtype=np.int64) - widths
    firsts = np.concatenate(([0], np.flatnonzero(atom == 0) + 1))
    return before + np.repeat(stretch_starts - before[firsts[:-1]], np.diff(firsts))


def _marks(
    documents: Sequence[Document],
    row_starts: list[int],
    offset: Array,
    widths: Array,
    base: Base,
    findings: Sequence[Finding],
) -> Array:
    copied_keys = {finding.key for finding in findings if finding.kind == "copy"}
    spans: dict[int, list[tuple[int, int]]] = {COPIED: [], SOURCE: []}
    walls = []
    for document, row in zip(documents, row_starts, strict=False):
        walls += [row + edge for answer in document.answers() for edge in answer]
        text = document.text if copied_keys else ""
        for origin, value in answer_values(document, base.added_pattern) if copied_keys else ():
            if value.key in copied_keys and value.text:
                source = text.rfind(value.text, 0, origin or value.start)
                for mark, at in ((COPIED, origin + value.start), (SOURCE, source)):
                    if at >= 0:
                        spans[mark].append((row + at, row + at + len(value.text)))

    marks = np.zeros(len(offset), np.uint8)
    if not len(offset):
        return marks
    for mark, marked in spans.items():
        if marked:
            starts, ends = np.array(marked).T
            depth = np.zeros(len(offset) + 1, np.int32)
            np.add.at(depth, np.searchsorted(offset + widths, starts, side="right"), 1)
            np.add.at(depth, np.searchsorted(offset, ends), -1)
            marks[np.cumsum(depth[:-1]) > 0] |= mark
    wall = np.array(walls, np.int64)
    holder = np.maximum(np.searchsorted(offset, wall, side="right") - 1, 0)
    into = wall - offset[holder]
    marks[holder[into == 0]] |= WALL
    marks[holder[(into > 0) & (into < widths[holder])]] |= HOLDS_WALL
    return marks
