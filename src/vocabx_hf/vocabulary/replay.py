"""Replay the shipped tokenizer over the corpus, to learn what adding or dropping each macro would change.

The tokenizer takes the longest chosen macro at its position, or else a step of the base. `remaining[p]` is the
cost of the text from position p on, so a different first move at p is worth a difference of two such costs.
That is exact for one occurrence; a candidate's figure is the sum over its occurrences.

Training text flatters a rare macro, which covers it where unseen text would need the shorter ones underneath.
So each macro may be given an *absence*: the share of documents in which it is treated as missing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vocabx_hf.vocabulary.hashing import SEED, mixed
from vocabx_hf.vocabulary.jit import N_THREADS, Array, compiled, in_threads
from vocabx_hf.vocabulary.lattice import Lattice
from vocabx_hf.vocabulary.miners import Candidates
from vocabx_hf.vocabulary.overflow import Overflow, Track

_TREE = [("parent", "i4"), ("n_atoms", "i4")]
_NODE = np.dtype([*_TREE, ("document", "i4"), ("n_documents", "i4"), ("here", "f4"), ("burst", "f4"), ("saving", "f8")])
_MACRO = np.dtype([*_TREE, ("node", "i4"), ("candidate", "i4"), ("salt", "u4"), ("absence", "u4")])
_STEP = np.dtype([("cost", "f4"), ("stride", "i4")])


class Path(NamedTuple):
    """By position."""

    remaining: Array
    macro: Array
    """The macro that matches there, or 0."""
    visited: Array

    @classmethod
    def blank(cls, size: int) -> Path:
        return cls(np.zeros(size), np.zeros(size, np.int32), np.zeros(size, bool))


class Replay(NamedTuple):
    saving: Array
    """By live candidate: what adding it would save or, if it is chosen, what dropping it would cost."""
    n_documents: Array
    burst: Array
    """The most that it saves in one document."""
    cost: float
    dearest_cost: float
    """The part of the cost that stands in the field with the highest price."""


class Replayer:
    def __init__(self, lattice: Lattice, candidates: Candidates, overflow: Overflow | None = None) -> None:
        self._lattice, self._candidates, self._overflow = lattice, candidates, overflow
        self._generator = np.random.default_rng(0)
        self._dearest = lattice.price.max(initial=0)
        self.path = Path.blank(len(lattice.atom))
        """Through the lattice, in each block's latest run."""

    @property
    def n_blocks(self) -> int:
        return len(self._lattice.blocks) + (self._overflow.n_blocks if self._overflow else 0)

    def run(self, live: Array, chosen: Array, piece_costs: Array, absence: Array, blocks: Sequence[int] = ()) -> Replay:
        """Replay these `blocks`, or all, for the `live` candidates, among which are the `chosen`.

        `absence` has an entry for each chosen macro, and the result one for each live candidate.
        """
        candidates, steps = self._candidates, self._steps(piece_costs)
        tips, nodes = _tables(candidates.parent, candidates.n_atoms, live, _NODE)
        rows, macros = _tables(nodes["parent"], nodes["n_atoms"], np.insert(chosen[live], 0, False), _MACRO)
        macros["candidate"][1:], macros["absence"][1:] = np.flatnonzero(chosen), absence * 0xFFFFFFFF
        macros["salt"] = self._generator.integers(1 << 32, size=len(macros))
        macros["node"] = tips[macros["candidate"]]

        def run_lane(lane: int) -> tuple[Array, Array]:
            costs, tally = np.zeros(2), nodes.copy()
            for block in (blocks or range(self.n_blocks))[lane::N_THREADS]:
                track, path = self._block(block)
                path.visited[:] = False
                track = track._replace(deepest=tips.take(track.deepest))
                _backward(track, steps, rows, macros, path)
                costs += _forward(track, steps, macros, path, tally, self._dearest)
            return costs, tally[1:]

        costs, tallies = zip(*in_threads(run_lane), strict=True)
        saving, n_documents = (np.sum([tally[name] for tally in tallies], axis=0) for name in ("saving", "n_documents"))
        burst = np.max([tally["burst"] for tally in tallies], axis=0)
        return Replay(saving, n_documents, burst, *np.sum(costs, axis=0).tolist())

    def _block(self, number: int) -> tuple[Track, Path]:
        lattice = self._lattice
        if self._overflow and number >= len(lattice.blocks):
            track = self._overflow.read(number - len(lattice.blocks))
            return track, Path.blank(len(track.step))
        at = lattice.blocks[number]
        track = Track(lattice.step[at], self._candidates.deepest[at], lattice.price[at], lattice.document[at])
        return track, Path(*(column[at] for column in self.path))

    def _steps(self, piece_costs: Array) -> Array:
        known = self._lattice.steps
        strides = self._overflow.strides if self._overflow else known.stride
        steps = np.empty(len(strides), _STEP)
        steps["stride"] = strides
        if self._overflow:
            steps["cost"] = self._overflow.step_costs
        steps["cost"][: len(known.stride)] = known.costs(piece_costs)
        return steps


def _tables(parent: Array, n_atoms: Array, mask: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """Each node's nearest ancestor in the mask, and the tree of those alone, which is small enough for the cache."""
    held, nearest = np.insert(np.flatnonzero(mask), 0, 0), _nearest(np.ascontiguousarray(parent), mask)
    table = np.zeros(len(held), dtype)
    table["parent"], table["n_atoms"] = nearest[parent[held]], n_atoms[held]
    return nearest, table


@compiled
def _nearest(parent: Array, mask: Array) -> Array:
    nearest, n_held = np.zeros(len(parent), np.int32), 0
    for node in range(1, len(parent)):
        n_held += mask[node]
        nearest[node] = n_held if mask[node] else nearest[parent[node]]
    return nearest


@compiled
def _is_absent(macro: Any, document: int) -> bool:
    return mixed(mixed(SEED, macro.salt), document) >> np.uint64(32) < macro.absence


@compiled
def _backward(track: Track, steps: Array, nearest: Array, macros: Array, path: Path) -> None:
    """Leaves each macro's row in `path.macro`."""
    step, deepest, price, document = track
    remaining, macro, _ = path
    for at in range(len(step)):
        macro[at] = nearest[deepest[at]]
    for at in range(len(step) - 1, -1, -1):
        row = macro[at]
        while _is_absent(macros[row], document[at]):
            row = macro[at] = macros[row].parent
        if row:
            remaining[at] = price[at] + remaining[at + macros[row].n_atoms]
        elif step[at]:
            remaining[at] = price[at] * steps[step[at]].cost + remaining[at + steps[step[at]].stride]
        else:
            remaining[at] = 0


@compiled
def _forward(track: Track, steps: Array, macros: Array, path: Path, nodes: Array, dearest: float) -> Any:
    step, deepest, price, document = track
    remaining, macro, visited = path
    cost = dearest_cost = 0.0
    at = 0
    while at < len(step):
        visited[at] = True
        row, node = macro[at], deepest[at]
        taken, macro[at] = macros[row].node, macros[row].candidate
        while node != taken:
            _count(nodes[node], remaining[at] - price[at] - remaining[at + nodes[node].n_atoms], document[at])
            node = nodes[node].parent
        own, end = price[at] * steps[step[at]].cost, at + steps[step[at]].stride
        if row:
            fallback = macros[row].parent
            while _is_absent(macros[fallback], document[at]):
                fallback = macros[fallback].parent
            if fallback:
                own, end = price[at], at + macros[fallback].n_atoms
            _count(nodes[taken], own + remaining[end] - remaining[at], document[at])
            own, end = price[at], at + macros[row].n_atoms
        cost += own
        dearest_cost += own * (price[at] == dearest)
        at = end
    return cost, dearest_cost


@compiled
def _count(node: Any, saving: float, document: int) -> None:
    if node.document != document + 1:
        node.document, node.here = document + 1, 0
        node.n_documents += 1
    node.here += saving
    node.burst = max(node.burst, node.here)
    node.saving += saving


@compiled
def accept(
    ranked: Array, gains: Array, threshold: float, limit: int, candidates: Candidates, path: Path, price: Array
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
        offered, left, n_claimed = 0.0, 0.0, 0
        for at in candidates.positions[candidates.first[node] : candidates.last[node]]:
            if path.visited[at] and candidates.n_atoms[path.macro[at]] < length:
                saving = path.remaining[at] - price[at] - path.remaining[at + length]
                offered += saving
                end = at
                while end < at + length and not taken[end]:
                    end += 1
                if end == at + length:
                    taken[at:end] = True
                    claimed[n_claimed] = at
                    n_claimed += 1
                    left += saving
        if offered <= 0 or gains[node] * min(left / offered * 1.001, 1.0) >= threshold:
            accepted[n_accepted] = node
            n_accepted += 1
        else:
            for at in claimed[:n_claimed]:
                taken[at : at + length] = False
    return accepted[:n_accepted]
