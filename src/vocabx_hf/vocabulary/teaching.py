"""What a token must save to be let into a task whose model writes free text.

Structure is learnt in a few steps, since its place foretells it. In free text a new token takes over a guess that
the base made well, and the model guesses it worse until it has written it hundreds of times. So a token's *lessons*
are its uses in free text, or its uses in prompts if it stands only there. A piece of a number is never let in:
the model would have to learn again how to copy numbers and to reckon with them.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import regex

from vocabx_hf.vocabulary.jit import Array, compiled
from vocabx_hf.vocabulary.lattice import ANSWER, FREE, Lattice
from vocabx_hf.vocabulary.miners import Candidates
from vocabx_hf.vocabulary.usage import piece_usage

_MIN_FREE_SHARE = 0.05
_DIGIT, _LETTER = 64, 128
_CLASSES = {_DIGIT: regex.compile(r"\p{N}"), _LETTER: regex.compile(r"\p{L}")}


def writes_free_text(lattice: Lattice) -> bool:
    n_free, n_written = (np.count_nonzero(lattice.marks & mark) for mark in (FREE, FREE | ANSWER))
    return bool(n_free > _MIN_FREE_SHARE * n_written)


def least_gains(lattice: Lattice, candidates: Candidates, floor: int) -> Array:
    """The gain at which each candidate saves `floor` tokens in its lessons. For structure it is 0."""
    if not floor:
        return np.zeros(len(candidates.parent), np.float32)
    return floor * _cost_per_lesson(candidates, lattice.marks | _classes(lattice.atoms)[lattice.atom], lattice.price)


def lessons_per_cost(lattice: Lattice, on_grid: Array) -> Array:
    """For each piece, what turns the cost of its uses into the number of its lessons."""
    counted = replace(lattice, price=np.ones_like(lattice.price))
    n_free, n_uses = (piece_usage(counted, at).weight for at in (on_grid & ((lattice.marks & FREE) > 0), on_grid))
    cost = piece_usage(lattice, on_grid).weight
    return np.where(n_free > 0, n_free, n_uses) / np.where(cost > 0, cost, np.inf)


def are_numbers(texts: list[str]) -> Array:
    """
    >>> are_numbers([" 0.5", "B12", "."]).tolist()
    [True, False, False]
    """
    return _classes(texts) == _DIGIT


def _classes(texts: list[str]) -> Array:
    return np.array([sum(bit for bit, pattern in _CLASSES.items() if pattern.search(text)) for text in texts], np.uint8)


@compiled
def _cost_per_lesson(candidates: Candidates, marks: Array, price: Array) -> Array:
    result = np.zeros(len(candidates.parent), np.float32)
    for node in range(1, len(result)):
        starts = candidates.positions[candidates.first[node] : candidates.last[node]]
        cost, n_free, n_structure, touched = 0.0, 0, 0, 0
        for start in starts:
            touched = 0
            for position in range(start, start + candidates.n_atoms[node]):
                touched |= marks[position]
            cost += price[start]
            n_free += (touched & FREE) != 0
            n_structure += (touched & (ANSWER | FREE)) == ANSWER
        if n_structure <= n_free:
            result[node] = np.inf if touched & (_DIGIT | _LETTER) == _DIGIT else cost / (n_free or len(starts))
    return result
