"""How much each pre-token or token is used, and in how many documents."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from vocabx_hf.vocabulary.bpe.encode import TokenSequences
from vocabx_hf.vocabulary.kernels import Array, compiled
from vocabx_hf.vocabulary.lattice.atoms import Steps
from vocabx_hf.vocabulary.lattice.build import Lattice, gather
from vocabx_hf.vocabulary.lattice.marks import ANSWER_EDGE, HOLDS_ANSWER_EDGE


class Usage(NamedTuple):
    weight: Array
    """Uses times their prices."""
    n_documents: Array
    sketch: Array
    """A sketch for linear counting, with a bit for each document modulo 64: a union of documents is a bitwise or."""

    @classmethod
    def none(cls, size: int) -> Usage:
        return cls(np.zeros(size), np.zeros(size, np.int64), np.zeros(size, np.uint64))


def pretoken_usage(lattice: Lattice, at: Array) -> Usage:
    """The use of each pre-token by the steps at the positions that the mask `at` picks."""
    at = np.flatnonzero(at)
    usage = Usage.none(len(lattice.pretokens))
    peak = _add_steps(lattice.step[at], lattice.price[at], lattice.document[at], lattice.steps, usage)
    return usage._replace(weight=damp_burstiness(usage.weight, peak, usage.n_documents))


def damp_burstiness(total: Array, peak: Array, n_documents: Array) -> Array:
    """Move a total halfway to what it would be if the document with the most of it (`peak`) were like the others.

    A phrase that one example repeats often says little about the next example.

    >>> damp_burstiness(np.array([12.0]), np.array([10.0]), np.array([3])).tolist()
    [7.5]
    """
    others = (total - peak) * n_documents / np.maximum(n_documents - 1, 1)
    return (total + np.where(n_documents > 1, others, total)) / 2


@compiled
def _add_steps(step: Array, price: Array, document: Array, steps: Steps, usage: Usage) -> Array:
    """Returns each pre-token's greatest weight in one document."""
    here, peak = np.zeros((2, len(usage.weight)))
    last_document = np.full(len(usage.weight), -1, np.int32)
    for at in range(len(step)):
        for i in range(steps.starts[step[at]], steps.starts[step[at] + 1]):
            pretoken = steps.pretokens[i]
            usage.weight[pretoken] += price[at]
            if last_document[pretoken] != document[at]:
                last_document[pretoken], here[pretoken] = document[at], 0
                usage.n_documents[pretoken] += 1
                usage.sketch[pretoken] |= np.uint64(1) << np.uint64(document[at] % 64)
            here[pretoken] += price[at]
            peak[pretoken] = max(peak[pretoken], here[pretoken])
    return peak


def n_documents_of_tokens(lattice: Lattice, at: Array, encoded: TokenSequences, first: int, n_tokens: int) -> Array:
    """The exact number of documents that use each token from `first` on, in the steps at the positions `at`.

    `encoded` holds each pre-token's tokens.
    """
    steps, counted = lattice.steps, np.concatenate(([0], np.cumsum(encoded.tokens >= first)))
    at = np.flatnonzero(at & (steps.costs(np.diff(counted[encoded.starts])) > 0)[lattice.step])
    pretokens = steps.pretokens[gather(steps.starts, lattice.step[at])]
    documents = np.repeat(lattice.document[at], np.diff(steps.starts)[lattice.step[at]])
    tokens = encoded.tokens[gather(encoded.starts, pretokens)].astype(np.int64) - first
    pairs = tokens << 32 | np.repeat(documents, np.diff(encoded.starts)[pretokens])
    return np.bincount(np.unique(pairs[tokens >= 0]) >> 32, minlength=n_tokens)


def steps_across_answer_edges(marks: Array, visited: Array) -> Array:
    """A mask of the base's steps that cross an answer's edge."""
    at = np.flatnonzero(visited)
    holder = at[np.searchsorted(at, np.flatnonzero(marks & (ANSWER_EDGE | HOLDS_ANSWER_EDGE)), side="right") - 1]
    crosses = (marks[holder] & (ANSWER_EDGE | HOLDS_ANSWER_EDGE)) != ANSWER_EDGE
    protected = np.zeros_like(visited)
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
def distinct_documents(n_counted: int, sketch: np.uint64) -> float:
    """Estimate the size of a union of sets of documents, from the sum of their sizes and their sketch."""
    n_bits = 0
    while sketch:
        sketch &= sketch - np.uint64(1)
        n_bits += 1
    return float(n_counted) if n_bits == 64 else min(float(n_counted), np.floor(-64 * np.log(1 - n_bits / 64)))
