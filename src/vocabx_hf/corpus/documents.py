"""Rendered examples, and the store that holds a corpus of them."""

from __future__ import annotations

import marshal
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
from numpy.typing import NDArray

Span = tuple[int, int]
"""A start and an end, in characters."""

# What recurs in a corpus (formats, labels, openings, scripts) shows in this much of it, which is read in a second.
SAMPLE_BYTES = 2 << 20
_IN_MEMORY_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class Document:
    """An example as the model sees it: one text, divided into priced roles."""

    parts: tuple[tuple[str, str], ...]
    """(role, text) in order. An assistant part is one whole answer, with its end-of-turn token."""
    image_digests: tuple[str, ...] = ()
    """They tell apart examples that have one text and other images."""

    @property
    def text(self) -> str:
        return "".join([text for _, text in self.parts])

    def spans(self) -> Iterator[tuple[str, int, int]]:
        """(role, start, end) of each part, in characters."""
        start = 0
        for role, text in self.parts:
            yield role, start, start + len(text)
            start += len(text)

    def answers(self) -> list[Span]:
        return [(start, end) for role, start, end in self.spans() if role == "assistant"]

    def written(self) -> list[Span]:
        """What a model learns to write: the answers, or all of a plain text."""
        return [(0, len(self.text))] if self.is_plain else self.answers()

    def text_of(self, *roles: str) -> str:
        """Those roles' parts, with a character between them that no word or value holds."""
        return "\0".join(text for role, text in self.parts if role in roles)

    @property
    def is_plain(self) -> bool:
        return self.parts[0][0] == "text"

    def map(self, change: Callable[[str], str]) -> Document:
        return Document(tuple((role, change(text)) for role, text in self.parts), self.image_digests)


class _File:
    def __init__(self) -> None:
        self.file = SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self.file.close)


@dataclass(frozen=True)
class DocumentStore:
    """Documents kept in a temporary file once they outgrow memory, so that a one-shot iterator can be read again.

    Indexing with a slice, a mask or an array of numbers gives a store that shares the file.
    """

    _store: _File
    _spans: NDArray[np.int64]

    @classmethod
    def of(cls, documents: Iterable[Document]) -> DocumentStore:
        store, ends = _File(), array("q", [0])
        for document in documents:
            ends.append(ends[-1] + store.file.write(marshal.dumps(document.parts, 2)))
        return cls(store, np.column_stack((ends[:-1], np.diff(ends))).astype(np.int64))

    @property
    def n_bytes(self) -> int:
        return int(self._spans[:, 1].sum())

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, which: Any) -> DocumentStore:
        return replace(self, _spans=self._spans[which])

    def __iter__(self) -> Iterator[Document]:
        for start, size in self._spans:
            self._store.file.seek(start)
            yield Document(marshal.loads(self._store.file.read(size)))

    def head(self, n_bytes: int = SAMPLE_BYTES) -> DocumentStore:
        """The first documents, up to the one that reaches this size."""
        return self[: int(np.searchsorted(np.cumsum(self._spans[:, 1]), n_bytes)) + 1]

    def batches(self, n_bytes: int) -> list[DocumentStore]:
        """Whole documents, about this many bytes at a time."""
        sizes = self._spans[:, 1]
        firsts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // n_bytes)) + 1
        return [replace(self, _spans=spans) for spans in np.split(self._spans, firsts) if len(spans)]
