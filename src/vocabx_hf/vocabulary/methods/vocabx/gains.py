"""Count each candidate's marginal gain, by simulating the new tokenizer over the lattice.

The tokenizer takes the longest chosen macro at its position, or else a step of the base. `remaining[p]` is the
cost of the text from position p on, so a different first move at p is worth a difference of two such costs.
That is exact for one occurrence; a candidate's gain is the sum over its occurrences.

Gains measured on training text overestimate rare macros, which cover text there that shorter ones would have to
cover elsewhere. So each macro may have a dropout rate: the share of documents in which it is treated as missing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vocabx_hf.vocabulary.kernels import N_THREADS, SEED, Array, compiled, in_threads, mixed
from vocabx_hf.vocabulary.lattice.build import Lattice
from vocabx_hf.vocabulary.methods.vocabx.candidates import Candidates
from vocabx_hf.vocabulary.methods.vocabx.spill import BlockArrays, SpilledBlocks

_TREE = [("parent", "i4"), ("n_atoms", "i4")]
_NODE = np.dtype([*_TREE, ("document", "i4"), ("n_documents", "i4"), ("here", "f4"), ("peak", "f4"), ("saving", "f8")])
_MACRO = np.dtype([*_TREE, ("node", "i4"), ("candidate", "i4"), ("salt", "u4"), ("dropout", "u4")])
_STEP = np.dtype([("cost", "f4"), ("stride", "i4")])


class Parse(NamedTuple):
    """By position."""

    remaining: Array
    macro: Array
    """The macro that matches there, or 0."""
    visited: Array

    @classmethod
    def blank(cls, size: int) -> Parse:
        return cls(np.zeros(size), np.zeros(size, np.int32), np.zeros(size, bool))


class Gains(NamedTuple):
    saving: Array
    """By live candidate: what adding it would save or, if it is chosen, what dropping it would cost."""
    n_documents: Array
    peak: Array
    """The most that it saves in one document."""
    cost: float
    dearest_cost: float
    """The part of the cost that falls in the role with the highest price."""


class GainCounter:
    def __init__(self, lattice: Lattice, candidates: Candidates, spilled: SpilledBlocks | None = None) -> None:
        self._lattice, self._candidates, self._spilled = lattice, candidates, spilled
        self._rng = np.random.default_rng(0)
        self._dearest = lattice.price.max(initial=0)
        self.parse = Parse.blank(len(lattice.atom))
        """Through the lattice, in each block's latest run."""

    @property
    def n_blocks(self) -> int:
        return len(self._lattice.blocks) + (self._spilled.n_blocks if self._spilled else 0)

    def run(
        self, live: Array, chosen: Array, pretoken_costs: Array, dropout: Array, blocks: Sequence[int] = ()
    ) -> Gains:
        """Count over these `blocks`, or all, for the `live` candidates, among which are the `chosen`.

        `dropout` has an entry for each chosen macro, and the result one for each live candidate.
        """
        candidates, steps = self._candidates, self._steps(pretoken_costs)
        tips, nodes = _tables(candidates.parent, candidates.n_atoms, live, _NODE)
        rows, macros = _tables(nodes["parent"], nodes["n_atoms"], np.insert(chosen[live], 0, False), _MACRO)
        macros["candidate"][1:], macros["dropout"][1:] = np.flatnonzero(chosen), dropout * 0xFFFFFFFF
        macros["salt"] = self._rng.integers(1 << 32, size=len(macros))
        macros["node"] = tips[macros["candidate"]]

        def run_lane(lane: int) -> tuple[Array, Array]:
            costs, totals = np.zeros(2), nodes.copy()
            for block in (blocks or range(self.n_blocks))[lane::N_THREADS]:
                arrays, parse = self._block(block)
                parse.visited[:] = False
                arrays = arrays._replace(deepest=tips.take(arrays.deepest))
                _backward(arrays, steps, rows, macros, parse)
                costs += _forward(arrays, steps, macros, parse, totals, self._dearest)
            return costs, totals[1:]

        costs, by_thread = zip(*in_threads(run_lane), strict=True)
        saving = np.sum([totals["saving"] for totals in by_thread], axis=0)
        n_documents = np.sum([totals["n_documents"] for totals in by_thread], axis=0)
        peak = np.max([totals["peak"] for totals in by_thread], axis=0)
        return Gains(saving, n_documents, peak, *np.sum(costs, axis=0).tolist())

    def _block(self, number: int) -> tuple[BlockArrays, Parse]:
        lattice = self._lattice
        if self._spilled and number >= len(lattice.blocks):
            arrays = self._spilled.read(number - len(lattice.blocks))
            return arrays, Parse.blank(len(arrays.step))
        at = lattice.blocks[number]
        arrays = BlockArrays(lattice.step[at], self._candidates.deepest[at], lattice.price[at], lattice.document[at])
        return arrays, Parse(*(column[at] for column in self.parse))

    def _steps(self, pretoken_costs: Array) -> Array:
        known = self._lattice.steps
        strides = self._spilled.strides if self._spilled else known.stride
        steps = np.empty(len(strides), _STEP)
        steps["stride"] = strides
        if self._spilled:
            steps["cost"] = self._spilled.step_costs
        steps["cost"][: len(known.stride)] = known.costs(pretoken_costs)
        return steps


def _tables(parent: Array, n_atoms: Array, mask: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """Each node's nearest ancestor in the mask, and the tree of those alone, which is small enough for the cache."""
    held = np.insert(np.flatnonzero(mask), 0, 0)
    nearest = _nearest(np.ascontiguousarray(parent), mask)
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
def _is_dropped(macro: Any, document: int) -> bool:
    return mixed(mixed(SEED, macro.salt), document) >> np.uint64(32) < macro.dropout


@compiled
def _backward(arrays: BlockArrays, steps: Array, nearest: Array, macros: Array, parse: Parse) -> None:
    """Leaves each macro's row in `parse.macro`."""
    step, deepest, price, document = arrays
    remaining, macro, _ = parse
    for at in range(len(step)):
        macro[at] = nearest[deepest[at]]
    for at in range(len(step) - 1, -1, -1):
        row = macro[at]
        while _is_dropped(macros[row], document[at]):
            row = macro[at] = macros[row].parent
        if row:
            remaining[at] = price[at] + remaining[at + macros[row].n_atoms]
        elif step[at]:
            remaining[at] = price[at] * steps[step[at]].cost + remaining[at + steps[step[at]].stride]
        else:
            remaining[at] = 0


@compiled
def _forward(arrays: BlockArrays, steps: Array, macros: Array, parse: Parse, nodes: Array, dearest: float) -> Any:
    step, deepest, price, document = arrays
    remaining, macro, visited = parse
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
            while _is_dropped(macros[fallback], document[at]):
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
    node.peak = max(node.peak, node.here)
    node.saving += saving


@compiled
def accept(
    ranked: Array, gains: Array, threshold: float, limit: int, candidates: Candidates, parse: Parse, price: Array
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
            if parse.visited[at] and candidates.n_atoms[parse.macro[at]] < length:
                saving = parse.remaining[at] - price[at] - parse.remaining[at + length]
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
