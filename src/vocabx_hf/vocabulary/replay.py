"""Replay the shipped tokenizer over the lattice, to learn what adding or dropping each macro would change.

The tokenizer takes the longest chosen macro at its position, or else a step of the base. `remaining[p]` is the
cost of the text from position p on, so a different first move at p is worth a difference of two such costs.
That is exact for one occurrence; a candidate's figure is the sum over its occurrences.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from vocabx_hf.vocabulary.jit import Array, compiled
from vocabx_hf.vocabulary.lattice import Lattice
from vocabx_hf.vocabulary.miners import Candidates

_TOTAL, _N_DOCUMENTS, _DOCUMENT = range(3)


class Usage(NamedTuple):
    """How much each piece or token is used."""

    weight: Array
    """Uses times their prices."""
    n_documents: Array
    signature: Array
    """A bit for each document that uses it, modulo 64: a union of documents is a bitwise or."""


class Replay(NamedTuple):
    remaining: Array
    longest: Array
    """The chosen macro that matches at each position, or 0."""
    visited: Array
    saving: Array
    """By candidate: what adding it would save or, if it is chosen, what dropping it would cost."""
    n_documents: Array


def replay(lattice: Lattice, candidates: Candidates, chosen: Array, piece_costs: Array) -> Replay:
    totals = np.concatenate(([0], np.cumsum(piece_costs[lattice.step_pieces])))
    step_costs = np.diff(totals[lattice.step_starts]).astype(np.float32)
    remaining, longest, visited, tally = _replay(
        lattice.step, lattice.stride, lattice.price, lattice.document, step_costs, candidates, chosen
    )
    return Replay(remaining, longest, visited, tally[:, _TOTAL], tally[:, _N_DOCUMENTS])


@compiled
def _replay(
    step: Array,
    stride: Array,
    price: Array,
    document: Array,
    step_costs: Array,
    candidates: Candidates,
    chosen: Array,
) -> tuple[Array, Array, Array, Array]:
    parent, n_atoms, deepest = candidates.parent, candidates.n_atoms, candidates.deepest
    nearest = np.zeros(len(parent), np.int32)
    for node in range(1, len(parent)):
        nearest[node] = node if chosen[node] else nearest[parent[node]]

    longest = np.zeros(len(step), np.int32)
    remaining = np.zeros(len(step) + 1)
    for at in range(len(step) - 1, -1, -1):
        macro = longest[at] = nearest[deepest[at]]
        if macro:
            remaining[at] = price[at] + remaining[at + n_atoms[macro]]
        else:
            remaining[at] = price[at] * step_costs[step[at]] + remaining[at + stride[at]]

    visited = np.zeros(len(step), np.bool_)
    tally = np.zeros((len(parent), 3))
    at = 0
    while at < len(step):
        visited[at] = True
        macro, node = longest[at], deepest[at]
        while node != macro:
            _count(tally, node, remaining[at] - price[at] - remaining[at + n_atoms[node]], document[at])
            node = parent[node]
        if macro:
            fallback = nearest[parent[macro]]
            if fallback:
                without = price[at] + remaining[at + n_atoms[fallback]]
            else:
                without = price[at] * step_costs[step[at]] + remaining[at + stride[at]]
            _count(tally, macro, without - remaining[at], document[at])
        at += n_atoms[macro] if macro else stride[at]
    return remaining, longest, visited, tally


@compiled
def _count(tally: Array, node: int, saving: float, document: int) -> None:
    if tally[node, _DOCUMENT] != document + 1:
        tally[node, _DOCUMENT] = document + 1
        tally[node, _N_DOCUMENTS] += 1
    tally[node, _TOTAL] += saving


@compiled
def accept(
    ranked: Array,
    gains: Array,
    threshold: float,
    limit: int,
    candidates: Candidates,
    state: Replay,
    price: Array,
) -> Array:
    """Take candidates in order while each still gains `threshold` on the text that those before it left."""
    taken = np.zeros(len(price), np.bool_)
    accepted = np.empty(len(ranked), np.int64)
    claimed = np.empty(len(price), np.int32)
    n_accepted = 0
    for node in ranked:
        if n_accepted >= limit:
            break
        length = candidates.n_atoms[node]
        saving, n_claimed = 0.0, 0
        for at in candidates.positions[candidates.first[node] : candidates.last[node]]:
            if state.visited[at] and candidates.n_atoms[state.longest[at]] < length:
                end = at
                while end < at + length and not taken[end]:
                    end += 1
                if end == at + length:
                    taken[at:end] = True
                    claimed[n_claimed] = at
                    n_claimed += 1
                    saving += state.remaining[at] - price[at] - state.remaining[end]
        if gains[node] * min(saving / state.saving[node] * 1.001, 1.0) >= threshold:
            accepted[n_accepted] = node
            n_accepted += 1
        else:
            for at in claimed[:n_claimed]:
                taken[at : at + length] = False
    return accepted[:n_accepted]


def piece_usage(lattice: Lattice, at: Array) -> Usage:
    """The use of each piece by the steps at the positions that the mask `at` picks."""
    n_pieces = len(lattice.pieces)
    usage = Usage(np.zeros(n_pieces), np.zeros(n_pieces, np.int64), np.zeros(n_pieces, np.uint64))
    _add_usage(at, lattice.step, lattice.price, lattice.document, lattice.step_starts, lattice.step_pieces, usage)
    return usage


@compiled
def _add_usage(
    mask: Array,
    step: Array,
    price: Array,
    document: Array,
    step_starts: Array,
    step_pieces: Array,
    usage: Usage,
) -> None:
    last_document = np.full(len(usage.weight), -1, np.int32)
    for at in range(len(step)):
        if mask[at]:
            for i in range(step_starts[step[at]], step_starts[step[at] + 1]):
                piece = step_pieces[i]
                usage.weight[piece] += price[at]
                if last_document[piece] != document[at]:
                    last_document[piece] = document[at]
                    usage.n_documents[piece] += 1
                    usage.signature[piece] |= np.uint64(1) << np.uint64(document[at] % 64)


@compiled
def distinct_documents(n_counted: int, signature: np.uint64) -> float:
    """Estimate the size of a union of sets of documents, from the sum of their sizes and their signatures."""
    n_bits = 0
    while signature:
        signature &= signature - np.uint64(1)
        n_bits += 1
    return float(n_counted) if n_bits == 64 else min(float(n_counted), np.floor(-64 * np.log(1 - n_bits / 64)))
