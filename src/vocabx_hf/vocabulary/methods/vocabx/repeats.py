"""Questions about where each candidate occurs, from which the policy's rules are made."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import regex

from vocabx_hf.vocabulary.kernels import Array, compiled
from vocabx_hf.vocabulary.lattice.build import Lattice
from vocabx_hf.vocabulary.lattice.marks import HOLDS_ANSWER_EDGE
from vocabx_hf.vocabulary.methods.vocabx.candidates import Candidates


@dataclass(frozen=True)
class Repeats:
    """`marked` and `atoms_with` give masks of the lattice's positions. The others give a value for each candidate."""

    lattice: Lattice
    candidates: Candidates
    on_pretoken: Array
    """A mask of the positions at which one of the base's words starts."""
    space_joins_digits: bool
    """Whether the base has tokens such as ` 5`."""

    @property
    def n_examples(self) -> int:
        return int(self.lattice.document.max(initial=0)) + 1

    @property
    def n_uses(self) -> Array:
        return self.candidates.last - self.candidates.first

    @property
    def first_atoms(self) -> Array:
        """The candidate that is only each one's first atom."""
        parent = self.candidates.parent
        first = np.where(parent > 0, parent, np.arange(len(parent)))
        while (first[first] != first).any():
            first = first[first]
        return first

    def marked(self, mark: int) -> Array:
        return (self.lattice.marks & mark) > 0

    def atoms_with(self, pattern: str | regex.Pattern[str]) -> Array:
        search = regex.compile(pattern).search
        return np.array([bool(search(atom)) for atom in self.lattice.atoms])[self.lattice.atom]

    def n_uses_touching(self, positions: Array, unless: Array | None = None) -> Array:
        """The uses that cover one of `positions`, and none of `unless`."""
        return self._count(positions, np.zeros_like(positions) if unless is None else unless, 0)

    def n_uses_running_into(self, positions: Array) -> Array:
        """The uses that cover one of `positions`, and start before it."""
        return self._count(positions, np.zeros_like(positions), 1)

    def cross(self, edge: int) -> Array:
        """Whether any use has text on both sides of a place with this mark."""
        n_crossing = self.n_uses_running_into(self.marked(edge))
        return n_crossing + self.n_uses_touching(self.marked(HOLDS_ANSWER_EDGE)) > 0

    def n_uses_inside_words(self, positions: Array) -> Array:
        """Of the uses that start at `positions`, those that start or end where no word of the base does.

        A base's pattern may take a space and a number as one word, and yet have no token that joins them. The number
        then has the same tokens without the space, so it counts as a word of its own.
        """
        edges = self.on_pretoken
        if not self.space_joins_digits:
            edges = edges | (self.atoms_with("^[0-9]") & np.roll(self.atoms_with("^ $"), 1))
        return _count_inside(self.candidates, edges, positions)

    def always_extend(self, positions: Array, cuts: Array) -> Array:
        """Whether the uses that start at `positions` all have the same atom before them, or the same after.

        None extends across the start of one of `cuts`.
        """
        return _always_extend(self.candidates, self.lattice.atom, positions, cuts)

    def contain(self, strings: Sequence[str]) -> Array:
        lattice, candidates = self.lattice, self.candidates
        found = np.zeros(len(candidates.parent), bool)
        if not strings:
            return found
        atoms = np.array(lattice.atoms, object)
        offset = np.concatenate(([0], np.cumsum(np.array(list(map(len, atoms)))[lattice.atom])))
        text, positions = "".join(atoms[lattice.atom]), candidates.positions[candidates.first[1:]]
        starts, ends = offset[positions], offset[positions + candidates.n_atoms[1:]]
        for string in strings:
            matches = regex.finditer(regex.escape(string), text, overlapped=True)
            places = np.array([*(match.start() for match in matches), len(text)])
            found[1:] |= places[np.searchsorted(places, starts)] + len(string) <= ends
        return found

    def _count(self, wanted: Array, unwanted: Array, n_skipped: int) -> Array:
        if not wanted.any():
            return np.zeros(len(self.candidates.parent), np.int32)
        return _count_uses(self.candidates, _distance_to_next(wanted), _distance_to_next(unwanted), n_skipped)


@compiled
def _distance_to_next(mask: Array) -> Array:
    """In positions. It stops counting beyond the length of any macro, so that two bytes hold it."""
    distance = np.full(len(mask) + 1, 1 << 14, np.int16)
    for at in range(len(mask) - 1, -1, -1):
        distance[at] = 0 if mask[at] else min(distance[at + 1] + 1, 1 << 14)
    return distance


@compiled
def _count_uses(candidates: Candidates, to_wanted: Array, to_unwanted: Array, n_skipped: int) -> Array:
    """The first `n_skipped` positions of a use do not count."""
    counts = np.zeros(len(candidates.parent), np.int32)
    for node in range(1, len(counts)):
        length = candidates.n_atoms[node] - n_skipped
        for start in candidates.positions[candidates.first[node] : candidates.last[node]]:
            counts[node] += to_wanted[start + n_skipped] < length <= to_unwanted[start + n_skipped]
    return counts


@compiled
def _always_extend(candidates: Candidates, atom: Array, counted: Array, cuts: Array) -> Array:
    """Atom 0 ends each segment, and no token takes it in."""
    extends = np.zeros(len(candidates.parent), np.bool_)
    for node in range(1, len(extends)):
        before = after = -1
        for start in candidates.positions[candidates.first[node] : candidates.last[node]]:
            if counted[start]:
                end = start + candidates.n_atoms[node]
                left = 0 if cuts[start] else atom[start - 1]
                right = 0 if cuts[end] else atom[end]
                before = left if before == -1 or before == left else 0
                after = right if after == -1 or after == right else 0
        extends[node] = before > 0 or after > 0
    return extends


@compiled
def _count_inside(candidates: Candidates, on_pretoken: Array, counted: Array) -> Array:
    counts = np.zeros(len(candidates.parent), np.int32)
    for node in range(1, len(counts)):
        for start in candidates.positions[candidates.first[node] : candidates.last[node]]:
            end = start + candidates.n_atoms[node]
            counts[node] += counted[start] and not (on_pretoken[start] and on_pretoken[end])
    return counts
