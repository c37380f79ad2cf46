"""Propose macros. One pass finds the repeats of the corpus, and five miners each take those of their shape.

| miner      | takes                                                        |
| ---------- | ------------------------------------------------------------ |
| word       | one word that the base splits                                |
| line       | a whole line                                                 |
| sentence   | a whole sentence                                             |
| expression | several words, with nothing but spaces between them          |
| structure  | any other run: one that holds punctuation, digits or breaks  |

An expression or a structure of more than four atoms is taken only if it cannot be extended, or ends where the policy
may stop a macro: before an opening brace, or after the quote that opens free text.
"""

from typing import Any, NamedTuple

import numpy as np
import regex

from vocabx_hf.tokenizer.patterns import MAX_MACRO_BYTES
from vocabx_hf.vocabulary.kernels import N_THREADS, Array, compiled, hash_strings, in_threads
from vocabx_hf.vocabulary.lattice.build import Lattice
from vocabx_hf.vocabulary.lattice.marks import OPENS_STRING

_WORD, _LINE, _SENTENCE, _EXPRESSION, _STRUCTURE = range(5)  # In the order of `methods.MINERS`.
_SHORT = 4

_OTHER, _SPACED, _LETTERS, _BREAK, _STOP, _BRACE = range(6)
_ATOM_CLASS = regex.compile(r"( \p{L}[\p{L}\p{M}]*)|(\p{L}[\p{L}\p{M}]*)|([\r\n]?)|([.!?。！？؟।])|( ?\{)")


class Candidates(NamedTuple):
    """A tree of repeats, parents first. Node 0 is the root and stands for no macro.

    The candidates that match at a position are `deepest[position]` and its ancestors.
    """

    parent: Array
    n_atoms: Array
    miner: Array
    first: Array
    last: Array
    """A candidate occurs at `positions[first:last]`."""
    n_documents: Array
    hash: Array
    positions: Array
    deepest: Array


def mine(lattice: Lattice, min_documents: int) -> Candidates:
    """The repeats that occur in at least so many documents."""
    encoded = [atom.encode() for atom in lattice.atoms]
    matches = map(_ATOM_CLASS.fullmatch, lattice.atoms)
    classes = np.array([match.lastindex if match else _OTHER for match in matches], np.uint8)
    n_bytes = np.array([len(atom) for atom in encoded], np.int32)
    deepest = np.zeros(len(lattice.atom), np.int32)
    may_stop = (classes == _BRACE)[lattice.atom] | ((lattice.marks & OPENS_STRING) > 0)

    def grow(thread: int) -> tuple[Array, Array]:
        starts = np.flatnonzero((lattice.atom % N_THREADS == thread) & (lattice.atom > 0)).astype(np.int32)
        return starts, _grow(lattice.atom, lattice.document, n_bytes, classes, may_stop, min_documents, starts, deepest)

    positions = np.zeros(0, np.int32)
    nodes = np.zeros((6, 1), np.int32)
    for starts, branch in in_threads(grow):
        n_before, branch = nodes.shape[1] - 1, branch[1:].T
        branch[0, branch[0] > 0] += n_before
        branch[3:5] += len(positions)
        if n_before:
            deepest[starts[deepest[starts] > 0]] += n_before
        positions = np.concatenate((positions, starts))
        nodes = np.concatenate((nodes, branch), axis=1)
    parent, n_atoms, miner, first, last, n_documents = np.ascontiguousarray(nodes)
    hashes = _hash_nodes(lattice.atom, parent, n_atoms, positions, first, *hash_strings(encoded))
    return Candidates(parent, n_atoms, miner, first, last, n_documents, hashes, positions, deepest)


@compiled
def _grow(
    atom: Array,
    document: Array,
    n_bytes: Array,
    classes: Array,
    may_stop: Array,
    min_documents: int,
    positions: Array,
    deepest: Array,
) -> Array:
    """Sort `positions` by the atoms that follow, one atom deeper at a time, while a group stays common."""
    nodes = np.zeros((1024, 6), np.int32)
    n_nodes = 1
    sizes = np.zeros(len(n_bytes), np.int32)
    n_documents = np.zeros(len(n_bytes), np.int32)
    last_document = np.zeros(len(n_bytes), np.int32)
    cursor = np.zeros(len(n_bytes), np.int32)
    followers = np.zeros(len(n_bytes), np.int32)
    spare = np.empty_like(positions)
    stack: list[tuple[Any, ...]] = [(0, len(positions), 0, 0, 0, 0)]
    while stack:
        first, last, depth, length, node, spread = stack.pop()
        n_followers = 0
        for i in range(first, last):
            position = spare[i] = positions[i]
            follower = atom[position + depth]
            if sizes[follower] == 0:
                followers[n_followers] = follower
                n_followers += 1
                n_documents[follower] = 0
                last_document[follower] = -1
            sizes[follower] += 1
            n_documents[follower] += last_document[follower] != document[position]
            last_document[follower] = document[position]

        if depth:
            miner = _miner(atom, classes, positions[first], depth)
            only = followers[0]
            extends = n_followers == 1 and only != 0 and length + n_bytes[only] <= MAX_MACRO_BYTES
            if not extends or depth <= _SHORT or may_stop[positions[first] + depth] or miner in (_LINE, _SENTENCE):
                if n_nodes == len(nodes):
                    nodes = np.concatenate((nodes, np.zeros_like(nodes)))
                for column, value in enumerate((node, depth, miner, first, last, spread)):
                    nodes[n_nodes, column] = value
                node = n_nodes
                n_nodes += 1

        start = first
        for follower in followers[:n_followers]:
            end, longer = start + sizes[follower], length + n_bytes[follower]
            if follower and n_documents[follower] >= min_documents and longer <= MAX_MACRO_BYTES:
                stack.append((start, end, depth + 1, longer, node, np.int64(n_documents[follower])))
            else:
                n_documents[follower] = 0
            cursor[follower], sizes[follower], start = start, 0, end
        for position in spare[first:last]:
            follower = atom[position + depth]
            positions[cursor[follower]] = position
            cursor[follower] += 1
            if n_documents[follower] == 0:
                deepest[position] = node
    return nodes[:n_nodes]


@compiled
def _miner(atom: Array, classes: Array, start: int, n_atoms: int) -> int:
    """The miner that a repeat belongs to, judged at its first occurrence."""
    end = start + n_atoms
    # At position 0, `start - 1` wraps round to the corpus's last atom, which is a break too.
    before, final, after = classes[atom[start - 1]], classes[atom[end - 1]], classes[atom[end]]
    words_only = one_word = True
    for position in range(start, end):
        kind = classes[atom[position]]
        if kind == _BREAK and position < end - 1:
            return _STRUCTURE
        words_only &= kind in (_SPACED, _LETTERS)
        one_word &= kind == _LETTERS or position == start
    if n_atoms == 1 or (words_only and one_word):
        return _WORD if words_only else _STRUCTURE
    if classes[atom[start]] in (_SPACED, _LETTERS):
        if before in (_BREAK, _STOP) and final == _STOP and n_atoms > 2:
            return _SENTENCE
        if before == _BREAK and _BREAK in (final, after):
            return _LINE
    elif before == _BREAK and (final == _BREAK or (after == _BREAK and atom[end])):
        return _LINE
    return _EXPRESSION if words_only else _STRUCTURE


@compiled
def _hash_nodes(
    atom: Array, parent: Array, n_atoms: Array, positions: Array, first: Array, hashes: Array, scales: Array
) -> Array:
    result = np.zeros(len(parent), np.uint64)
    for node in range(1, len(parent)):
        start = positions[first[node]]
        result[node] = result[parent[node]]
        for position in range(start + n_atoms[parent[node]], start + n_atoms[node]):
            result[node] = result[node] * scales[atom[position]] + hashes[atom[position]]
    return result
