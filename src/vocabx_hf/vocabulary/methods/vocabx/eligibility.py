"""Which candidates may become tokens, and how much each must save to be worth the risk.

Template tokens are predictable from their position, so they train quickly. In free text a new token replaces a
prediction that the base made well, and the model makes it worse until it has written the token hundreds of times.
So what counts is a token's supervised occurrences: its uses in free text, or in prompts if it occurs only there.
In prose, a macro that stands for a choice of words costs accuracy however often it is seen.
Part of a number is never admitted, since the model would have to relearn copying and arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import regex

from vocabx_hf.vocabulary.kernels.jit import Array, compiled
from vocabx_hf.vocabulary.lattice.build import Lattice
from vocabx_hf.vocabulary.lattice.marks import ANSWER, ANSWER_EDGE, COPIED, FREE, HOLDS_ANSWER_EDGE, READ, SOURCE
from vocabx_hf.vocabulary.lattice.usage import pretoken_usage
from vocabx_hf.vocabulary.methods.vocabx.candidates import Candidates

_MIN_FREE_SHARE = 0.05
_LONG_REPEAT = 8  # In atoms.
_DIGIT, _LETTER = 256, 512  # Above the lattice's marks.
_MAX_STRAY_SHARE = 0.02
_CLASSES = {_DIGIT: regex.compile(r"\p{N}"), _LETTER: regex.compile(r"\p{L}")}


def writes_free_text(lattice: Lattice) -> bool:
    n_free, n_written = (np.count_nonzero(lattice.marks & mark) for mark in (FREE, FREE | ANSWER))
    return bool(n_free > _MIN_FREE_SHARE * n_written)


def least_gains(lattice: Lattice, candidates: Candidates, floor: int) -> Array:
    """The gain at which each candidate saves `floor` tokens in its supervised occurrences. For structure it is 0."""
    if not floor:
        return np.zeros(len(candidates.parent), np.float32)
    return floor * _cost_per_supervised(
        candidates, lattice.marks | _classes(lattice.atoms)[lattice.atom], lattice.price
    )


def supervised_per_cost(lattice: Lattice, on_pretoken: Array) -> Array:
    """For each pre-token, what turns the cost of its uses into its supervised occurrences."""
    counted = replace(lattice, price=np.ones_like(lattice.price))
    n_free, n_uses = (
        pretoken_usage(counted, at).weight for at in (on_pretoken & ((lattice.marks & FREE) > 0), on_pretoken)
    )
    cost = pretoken_usage(lattice, on_pretoken).weight
    return np.where(n_free > 0, n_free, n_uses) / np.where(cost > 0, cost, np.inf)


def are_numbers(texts: list[str]) -> Array:
    """
    >>> are_numbers([" 0.5", "B12", "."]).tolist()
    [True, False, False]
    """
    return _classes(texts) == _DIGIT


def hold_free_numbers(lattice: Lattice, candidates: Candidates) -> Array:
    """Which candidates hold a number in free text, at their first use. Digits that end a name, as in `t1`, are none."""
    classes, spaced = _classes(lattice.atoms)[lattice.atom], np.array([atom[:1] == " " for atom in lattice.atoms])
    ends_name = ~spaced[lattice.atom] & (np.roll(classes, 1) & _LETTER > 0)
    n_numbers = np.concatenate(([0], np.cumsum((classes == _DIGIT) & ~ends_name & (lattice.marks & FREE > 0))))
    starts = candidates.positions[candidates.first[1:]]
    return np.concatenate(([False], n_numbers[starts + candidates.n_atoms[1:]] > n_numbers[starts]))


def predictability(lattice: Lattice, candidates: Candidates) -> Array:
    """For a candidate of prose, how often the text goes on as it does, where it has begun. Others have 1.

    Free text is prose unless most of it, in that example, lies in long repeats, as queries on one schema do.
    """
    lengths, at = candidates.n_atoms[candidates.deepest], np.arange(len(lattice.marks), dtype=np.int32)
    repeated = np.maximum.accumulate(at + lengths * (lengths >= _LONG_REPEAT)) > at
    free, n_documents = (lattice.marks & FREE) > 0, lattice.document.max(initial=0) + 1
    n_repeated, n_new = (
        np.bincount(lattice.document[free & each], None, n_documents) for each in (repeated, ~repeated)
    )
    formulaic = (n_repeated > n_new)[lattice.document]
    return _predictability(candidates, np.where(formulaic, lattice.marks & ~np.uint8(FREE), lattice.marks))


@compiled
def _predictability(candidates: Candidates, marks: Array) -> Array:
    """A use has begun at its first atom, taken with the atom before it if that pair is a candidate."""
    n_nodes, n_uses = len(candidates.parent), candidates.last - candidates.first
    opening, pair, seen = np.zeros(n_nodes, np.int32), np.zeros(n_nodes, np.int32), np.zeros(n_nodes, np.int32)
    for node in range(1, n_nodes):
        opening[node] = opening[candidates.parent[node]] or node
        pair[node] = node if candidates.n_atoms[node] == 2 else pair[candidates.parent[node]]
    result = np.ones(n_nodes, np.float32)
    for node in range(1, n_nodes):
        starts = candidates.positions[candidates.first[node] : candidates.last[node]]
        n_free = n_structure = 0
        for start in starts:
            touched = _touched(marks, start, candidates.n_atoms[node])
            n_free += (touched & FREE) != 0
            n_structure += (touched & (ANSWER | FREE)) == ANSWER
        if n_free and n_structure <= n_free:
            contexts = pair[candidates.deepest[starts - 1]]
            for context in contexts:
                seen[context] += 1
            total = 0.0
            for context in contexts:
                total += seen[context] / n_uses[context] if context else n_uses[node] / n_uses[opening[node]]
            result[node], seen[contexts] = total / len(starts), 0
    return result


@compiled
def _touched(marks: Array, start: int, n_atoms: int) -> int:
    touched = 0
    for position in range(start, start + n_atoms):
        touched |= marks[position]
    return touched


def _classes(texts: list[str]) -> Array:
    return np.array(
        [sum(bit for bit, pattern in _CLASSES.items() if pattern.search(text)) for text in texts], np.uint16
    )


@compiled
def _cost_per_supervised(candidates: Candidates, marks: Array, price: Array) -> Array:
    result = np.zeros(len(candidates.parent), np.float32)
    for node in range(1, len(result)):
        starts = candidates.positions[candidates.first[node] : candidates.last[node]]
        cost, n_free, n_structure, touched = 0.0, 0, 0, 0
        for start in starts:
            touched = _touched(marks, start, candidates.n_atoms[node])
            cost += price[start]
            n_free += (touched & FREE) != 0
            n_structure += (touched & (ANSWER | FREE)) == ANSWER
        if n_structure <= n_free:
            result[node] = np.inf if touched & (_DIGIT | _LETTER) == _DIGIT else cost / (n_free or len(starts))
    return result


@compiled
def respects_protection(candidates: Candidates, marks: Array, on_pretoken: Array, keep_pretokens: bool) -> Array:
    """Which candidates leave alone what is protected.

    None may cross an answer's edge or stand in a copied value, and few of a candidate's uses may touch the
    text that is copied from. With `keep_pretokens`, it must mostly start and end where the base's pre-tokens do.
    """
    result = np.ones(len(candidates.parent), np.bool_)
    for node in range(1, len(result)):
        n_uses = candidates.last[node] - candidates.first[node]
        n_on_source = n_inside = 0
        for start in candidates.positions[candidates.first[node] : candidates.last[node]]:
            end = start + candidates.n_atoms[node]
            touched = marks[start] & ~ANSWER_EDGE
            for position in range(start + 1, end):
                touched |= marks[position]
            if touched & (COPIED | ANSWER_EDGE | HOLDS_ANSWER_EDGE):
                result[node] = False
                break
            n_on_source += (touched & SOURCE) != 0
            n_inside += not (on_pretoken[start] and on_pretoken[end])
        if n_on_source > _MAX_STRAY_SHARE * n_uses or (keep_pretokens and n_inside > 0.5 * n_uses):
            result[node] = False
    return result


def spare_prompts(lattice: Lattice, candidates: Candidates) -> Array:
    """Which candidates leave what the model must read as the base splits it.

    A prompt's token is cheap, and a model learns to read a new one slowly: fusing a prompt's evidence costs accuracy
    and shortens no answer. Two kinds are let through: boilerplate, which nearly every example has just once, and the
    answers' own structure, as when a prompt shows earlier answers.
    """
    n_read, n_structure = _count_uses(candidates, lattice.marks)
    n_uses, n_documents = candidates.last - candidates.first, candidates.n_documents
    boilerplate = (n_documents >= 0.9 * (lattice.document.max(initial=0) + 1)) & (n_uses <= 1.1 * n_documents)
    return (n_read <= _MAX_STRAY_SHARE * n_uses) | boilerplate | (n_structure >= 0.1 * n_read)


@compiled
def _count_uses(candidates: Candidates, marks: Array) -> tuple[Array, Array]:
    n_read, n_structure = np.zeros(len(candidates.parent), np.int32), np.zeros(len(candidates.parent), np.int32)
    for node in range(1, len(n_read)):
        for start in candidates.positions[candidates.first[node] : candidates.last[node]]:
            touched = _touched(marks, start, candidates.n_atoms[node])
            n_read[node] += (touched & READ) != 0
            n_structure[node] += (touched & (ANSWER | FREE)) == ANSWER
    return n_read, n_structure


def contain(lattice: Lattice, candidates: Candidates, strings: Sequence[str]) -> Array:
    """Which candidates contain one of the strings."""
    atoms = np.array(lattice.atoms, object)
    offset = np.concatenate(([0], np.cumsum(np.array(list(map(len, atoms)))[lattice.atom])))
    text, positions = "".join(atoms[lattice.atom]), candidates.positions[candidates.first[1:]]
    starts, ends = offset[positions], offset[positions + candidates.n_atoms[1:]]
    found = np.zeros(len(candidates.parent), bool)
    for string in strings:
        matches = regex.finditer(regex.escape(string), text, overlapped=True)
        places = np.array([*(match.start() for match in matches), len(text)])
        found[1:] |= places[np.searchsorted(places, starts)] + len(string) <= ends
    return found
