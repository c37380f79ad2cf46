"""The part of a corpus that does not fit in the lattice: matched against the candidates once, and kept on disk."""

import pickle
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np

from vocabx_hf.corpus.documents import DocumentStore
from vocabx_hf.tokenizer.base import BaseBpe
from vocabx_hf.vocabulary.bpe.encode import Strings
from vocabx_hf.vocabulary.kernels import SEED, Array, Interner, compiled, mixed, number_of
from vocabx_hf.vocabulary.lattice.build import Block, Lattice, LatticeBuilder
from vocabx_hf.vocabulary.methods.vocabx.candidates import Candidates

_PRETOKENS_AT_A_TIME = 500_000


class BlockArrays(NamedTuple):
    """What counting gains needs of a block."""

    step: Array
    deepest: Array
    price: Array
    document: Array


class SpilledBlocks:
    def __init__(
        self, documents: DocumentStore, builder: LatticeBuilder, lattice: Lattice, candidates: Candidates, base: BaseBpe
    ) -> None:
        self.weight = np.zeros(len(candidates.parent))
        """The priced positions at which each candidate is the longest that matches."""
        self._file, self._lock = TemporaryFile(), threading.Lock()  # noqa: SIM115
        self._places: list[int] = []
        weakref.finalize(self, self._file.close)
        self._match(builder.blocks(documents, guarded=False), lattice, candidates)

        # A pre-token that the lattice lacks is rare, so it is priced once, as the base splits it.
        pretokens, steps, costs = builder.atomiser.pretokens, builder.atomiser.steps, []
        for first in range(0, len(pretokens), _PRETOKENS_AT_A_TIME):
            strings = Strings.of_texts(base, pretokens[first : first + _PRETOKENS_AT_A_TIME])
            costs.append(np.diff(strings.encode(np.ones(len(base.tokens), bool))[0].starts))
        self.strides, self.step_costs = steps.stride, steps.costs(np.concatenate([np.zeros(0), *costs]))

    @property
    def n_blocks(self) -> int:
        return len(self._places)

    def read(self, number: int) -> BlockArrays:
        with self._lock:
            self._file.seek(self._places[number])
            step, deepest, price, document = pickle.load(self._file)
        return BlockArrays(step, deepest, np.repeat(*price), np.repeat(*document))

    def _match(self, blocks: Iterable[Block], lattice: Lattice, candidates: Candidates) -> None:
        starts = np.concatenate(([0], candidates.positions[candidates.first[1:]]))
        edges = Interner()
        edges.add(_edge_keys(lattice.atom, starts, candidates.parent, candidates.n_atoms))

        def store(block: Block) -> None:
            deepest = _descend(block.atom, edges.table, lattice.atom, starts, candidates.n_atoms)
            add_weights(self.weight, deepest, block.price)
            self._places.append(self._file.tell())
            pickle.dump((block.step, deepest, _runs(block.price), _runs(block.document)), self._file)

        with ThreadPoolExecutor(1) as pool:  # One block is matched while the next is cut.
            stored = pool.submit(int)
            for block in blocks:
                stored.result()
                stored = pool.submit(store, block)  # type: ignore[arg-type]
            stored.result()


def _runs(values: Array) -> tuple[Array, Array]:
    """(values, lengths) of the runs of equal values."""
    starts = np.flatnonzero(np.diff(values, prepend=values[:1] - 1))
    return values[starts], np.diff(starts, append=len(values))


@compiled
def add_weights(weight: Array, deepest: Array, price: Array) -> None:
    for at in range(len(deepest)):
        weight[deepest[at]] += price[at]


@compiled
def _edge_keys(atom: Array, starts: Array, parent: Array, n_atoms: Array) -> Array:
    """A key for each candidate, from its parent and the first atom that it adds."""
    keys = np.full(len(parent), SEED)
    for node in range(1, len(parent)):
        keys[node] = mixed(mixed(SEED, parent[node]), atom[starts[node] + n_atoms[parent[node]]])
    return keys


@compiled
def _descend(atom: Array, edges: Array, known: Array, starts: Array, n_atoms: Array) -> Array:
    """The longest candidate at each position. Candidate `c` is `known[starts[c]:][:n_atoms[c]]`."""
    deepest = np.zeros(len(atom), np.int32)
    for at in range(len(atom)):
        depth = 0
        while True:
            child = number_of(edges, mixed(mixed(SEED, deepest[at]), atom[at + depth]))
            if child <= 0:
                break
            depth += 1
            while depth < n_atoms[child] and atom[at + depth] == known[starts[child] + depth]:
                depth += 1
            if depth < n_atoms[child]:
                break
            deepest[at] = child
    return deepest
