"""How much each piece or token is used, and in how many documents."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from vocabx_hf.vocabulary.atoms import Steps
from vocabx_hf.vocabulary.jit import Array, compiled
from vocabx_hf.vocabulary.lattice import COPIED, HOLDS_WALL, WALL, Lattice


class Usage(NamedTuple):
    weight: Array
    """Uses times their prices."""
    n_documents: Array
    signature: Array
    """A bit for each document that uses it, modulo 64: a union of documents is a bitwise or."""

    @classmethod
    def none(cls, size: int) -> Usage:
        return cls(np.zeros(size), np.zeros(size, np.int64), np.zeros(size, np.uint64))


def piece_usage(lattice: Lattice, at: Array) -> Usage:
    """The use of each piece by the steps at the positions that the mask `at` picks."""
    at = np.flatnonzero(at)
    usage = Usage.none(len(lattice.pieces))
    burst = _add_steps(lattice.step[at], lattice.price[at], lattice.document[at], lattice.steps, usage)
    return usage._replace(weight=tempered(usage.weight, burst, usage.n_documents))


def tempered(total: Array, burst: Array, n_documents: Array) -> Array:
    """One row's pet phrase says little of the next row. So go halfway from a total to what it would be, were the
    document with the most of it (`burst`) like the others.

    >>> tempered(np.array([12.0]), np.array([10.0]), np.array([3])).tolist()
    [7.5]
    """
    others = (total - burst) * n_documents / np.maximum(n_documents - 1, 1)
    return (total + np.where(n_documents > 1, others, total)) / 2


@compiled
def _add_steps(step: Array, price: Array, document: Array, steps: Steps, usage: Usage) -> Array:
    """Returns each piece's greatest weight in one document."""
    here, burst = np.zeros((2, len(usage.weight)))
    last_document = np.full(len(usage.weight), -1, np.int32)
    for at in range(len(step)):
        for i in range(steps.starts[step[at]], steps.starts[step[at] + 1]):
            piece = steps.pieces[i]
            usage.weight[piece] += price[at]
            if last_document[piece] != document[at]:
                last_document[piece], here[piece] = document[at], 0
                usage.n_documents[piece] += 1
                usage.signature[piece] |= np.uint64(1) << np.uint64(document[at] % 64)
            here[piece] += price[at]
            burst[piece] = max(burst[piece], here[piece])
    return burst


def protected_steps(marks: Array, visited: Array) -> Array:
    """A mask of the base's steps that lie in a copied value or cross an answer's edge."""
    at = np.flatnonzero(visited)
    holder = at[np.searchsorted(at, np.flatnonzero(marks & (WALL | HOLDS_WALL)), side="right") - 1]
    crosses = (marks[holder] & (WALL | HOLDS_WALL)) != WALL
    protected = visited & ((marks & COPIED) > 0)
    protected[holder[crosses]] = True
    return protected


@compiled
def base_path(step: Array, stride: Array) -> Array:
    """A mask of the positions that the base's pattern stops at when there are no macros."""
    visited = np.zeros(len(step), np.bool_)
    at = 0
    while at < len(step):
        visited[at] = True
        at += stride[step[at]]
    return visited


@compiled
def distinct_documents(n_counted: int, signature: np.uint64) -> float:
    """Estimate the size of a union of sets of documents, from the sum of their sizes and their signatures."""
    n_bits = 0
    while signature:
        signature &= signature - np.uint64(1)
        n_bits += 1
    return float(n_counted) if n_bits == 64 else min(float(n_counted), np.floor(-64 * np.log(1 - n_bits / 64)))
