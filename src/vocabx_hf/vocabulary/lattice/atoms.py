"""Cut text into numbered atoms, and find the step that the base's pattern takes from each.

The text between two places where a macro may start is an *atom*. Where no macro matches, the tokenizer takes a
*step*: one or more matches of the base's pattern (*pre-tokens*), up to the next such place. The pattern itself is run
once for each new step and each new shape of context; all else is compiled.
"""

import functools
from array import array
from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import regex

from vocabx_hf.tokenizer.patterns import UNSPACED
from vocabx_hf.vocabulary.kernels import SEED, Array, Interner, compiled, keys_of_runs, mixed

_OTHER, _LETTER, _LOWER, _UPPER, _UNSPACED, _MARK, _DIGIT, _SPACE = range(8)
_CLASSES = {
    _LETTER: r"\p{L}",
    _LOWER: r"\p{Ll}",
    _UPPER: r"\p{Lu}",
    _UNSPACED: UNSPACED,
    _MARK: r"\p{M}",
    _DIGIT: r"\p{N}",
    _SPACE: r"\s",
}
_BROAD = (_OTHER, _LETTER, _LETTER, _LETTER, _LETTER, _OTHER, _DIGIT, _SPACE)
_BLANK = ord(" ")
# A step is looked up from every atom in it, so an endless run of punctuation would take quadratic time.
_MAX_STEP_ATOMS = 128
_CONTRACTION = regex.compile(r"(?i:[sdmt]|ll|ve|re)")
_SHAPE = regex.compile(r"(?P<a>\p{L}(?:[\p{L}\p{M}]*\p{L})?)|(?P<m>\p{M}+)|\p{N}")


class Steps(NamedTuple):
    """Step `s` is `stride[s]` atoms, and the pre-tokens `pretokens[starts[s]:starts[s + 1]]`. Step 0 is atom 0."""

    stride: Array
    starts: Array
    pretokens: Array

    def costs(self, pretoken_costs: Array) -> Array:
        return np.diff(np.concatenate(([0], np.cumsum(pretoken_costs[self.pretokens])))[self.starts])


class Atomiser:
    """Numbers stay the same from one text to the next. Atom 0 ends each segment that no token may leave."""

    def __init__(self, pattern: str, splits_words: bool, find_cuts: Callable[[str], Array] | None = None) -> None:
        """`splits_words` is as in `patterns.boundary`. `find_cuts` gives a mask of more places where a word ends."""
        self._find_cuts = find_cuts
        self._search, self._fine = regex.compile(pattern).search, splits_words
        # Gemma's pattern takes a run of digits and punctuation as one pre-token.
        self._broad = [_OTHER if kind == _DIGIT and self._pretoken_end("1.", 0, 2) == 2 else kind for kind in _BROAD]
        self._atoms, self._contexts, self._steps = Interner(), Interner(), Interner()
        self.atoms: list[str] = []
        self._pretoken_numbers: dict[str, int] = {}
        self._shape_numbers: dict[str, int] = {}
        self._shapes = array("i")
        self._kinds = array("i")
        self._context_strides = array("i")
        self._strides = array("i")
        self._step_starts = array("q", [0])
        self._step_pretokens = array("i")
        self.cut("", np.zeros((1, 2), np.int64))

    @property
    def pretokens(self) -> list[str]:
        return list(self._pretoken_numbers)

    @property
    def steps(self) -> Steps:
        return Steps(np.array(self._strides), np.array(self._step_starts), np.array(self._step_pretokens))

    def cut(self, text: str, segments: Array) -> tuple[Array, Array, Array]:
        """(atom, step, offset in `text`) of each position. `segments` has a row (start, end) for each."""
        codes = np.frombuffer(text.encode("utf-32-le"), np.int32)
        cuts = self._find_cuts(text) if self._find_cuts else np.zeros(len(codes) + 1, bool)
        offset, keys = _cut(codes, segments, _classes(), self._fine, cuts)
        atom, firsts = self._atoms.add(keys)
        for first in firsts.tolist():
            self._add_atom(text[offset[first] : offset[first + 1]] if atom[first] else "")

        keys, reach = _contexts(atom, np.frombuffer(self._shapes, np.int32), np.frombuffer(self._kinds, np.int32))
        context, firsts = self._contexts.add(keys)
        for first in firsts.tolist():
            self._context_strides.append(self._stride(text, offset[first : first + reach[first] + 1].tolist()))
        stride = np.frombuffer(self._context_strides, np.int32)[context]

        at = np.arange(len(atom))
        if self._find_cuts:
            cut_atoms = np.append(np.flatnonzero(cuts[offset]), len(atom))
            stride = np.minimum(stride, cut_atoms[np.searchsorted(cut_atoms, at, side="right")] - at).astype(np.int32)
        step, firsts = self._steps.add(keys_of_runs(atom, at, at + stride))
        self._strides.extend(stride[firsts].tolist())
        edges = (offset[np.minimum(firsts + n, len(atom) - 1)].tolist() for n in (0, stride[firsts], reach[firsts]))
        for start, end, limit in zip(*edges, strict=True):
            self._add_pretokens(text, start, end, limit)
        return atom, step, offset

    def _add_atom(self, atom: str) -> None:
        """An atom's shape is all that pre-tokenizer regexes tell apart. Its kind holds the classes at its two ends."""
        self.atoms.append(atom)
        shape = _SHAPE.sub(lambda match: match.lastgroup or "0", atom)
        if contraction := _CONTRACTION.match(atom):
            shape = contraction[0] + shape * (contraction[0] != atom)
        self._shapes.append(self._shape_numbers.setdefault(shape, len(self._shape_numbers)))
        first, last = (self._broad[_classes()[ord(end or "!")]] for end in (atom[:1], atom[-1:]))
        self._kinds.append(first << 8 | last)

    def _pretoken_end(self, text: str, at: int, limit: int) -> int:
        match = self._search(text, at, limit)
        return limit if match is None else match.start() if match.start() > at else max(match.end(), at + 1)

    def _stride(self, text: str, edges: list[int]) -> int:
        at, n_atoms = edges[0], 1
        while n_atoms < len(edges) and at != edges[n_atoms]:
            at = self._pretoken_end(text, at, edges[-1])
            n_atoms = bisect_left(edges, at, n_atoms)
        return n_atoms

    def _add_pretokens(self, text: str, at: int, end: int, limit: int) -> None:
        numbers = self._pretoken_numbers
        while at < end:
            start, at = at, min(self._pretoken_end(text, at, limit), end)
            self._step_pretokens.append(numbers.setdefault(text[start:at], len(numbers)))
        self._step_starts.append(len(self._step_pretokens))


@functools.cache
def _classes() -> Array:
    everything = np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    classes = np.zeros(len(everything), np.uint8)
    for kind, pattern in _CLASSES.items():
        for match in regex.finditer(pattern + "+", everything):
            classes[match.start() : match.end()] = kind
    return classes


@compiled
def _cut(codes: Array, segments: Array, classes: Array, splits_words: bool, cuts: Array) -> tuple[Array, Array]:
    """Where each atom starts, and its key. This is `patterns.boundary`, compiled."""
    offset = np.empty(len(codes) + len(segments), np.int32)
    keys = np.empty(len(offset), np.uint64)
    n = 0
    for segment in range(len(segments)):
        start, end = segments[segment, 0], segments[segment, 1]
        before = _OTHER
        for at in range(start, end):
            kind = classes[codes[at]]
            if at == start or cuts[at]:
                joined = False
            elif kind == _MARK:
                joined = True
            elif splits_words and (kind == _UNSPACED or before == _UNSPACED):
                joined = False
            elif codes[at - 1] == _BLANK:
                in_run = codes[at] == _BLANK and at + 1 < end and codes[at + 1] == _BLANK
                joined = in_run or kind < _DIGIT
            elif _LETTER <= kind <= _UNSPACED:
                at_capital = before == _UPPER or (before == _LOWER and kind == _UPPER)
                joined = _LETTER <= before <= _MARK and not (splits_words and at_capital)
            else:
                joined = kind == _DIGIT and before == _DIGIT and not splits_words
            if not joined:
                offset[n], keys[n] = at, SEED
                n += 1
            keys[n - 1] = mixed(keys[n - 1], codes[at])
            before = kind
        offset[n], keys[n] = end, SEED
        n += 1
    return offset[:n].copy(), keys[:n]


@compiled
def _contexts(atom: Array, shapes: Array, kinds: Array) -> tuple[Array, Array]:
    """The key and the length of the atoms that decide each step: to the end of a word, or into a third class."""
    keys, reach = np.full(len(atom), SEED), np.zeros(len(atom), np.int32)
    for at in range(len(atom)):
        end, n_changes, kind = at, 0, kinds[atom[at]] & 0xFF
        while atom[end] and n_changes < 2 and end - at < _MAX_STEP_ATOMS:
            first, last = kinds[atom[end]] >> 8, kinds[atom[end]] & 0xFF
            if end > at and kind == _LETTER and first != _LETTER:
                break
            n_changes += last != kind and not (last == _LETTER and n_changes)
            kind = last
            keys[at] = mixed(keys[at], shapes[atom[end]])
            end += 1
        reach[at] = end - at
    return keys, reach
