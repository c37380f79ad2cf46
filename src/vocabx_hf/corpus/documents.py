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

    def answers(self) -> list[tuple[int, int]]:
        return [(start, end) for role, start, end in self.spans() if role == "assistant"]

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

    def split(self, n_bytes: int) -> tuple[DocumentStore, DocumentStore]:
        """The first documents, up to the one that reaches this size, and the rest."""
        n_documents = int(np.searchsorted(np.cumsum(self._spans[:, 1]), n_bytes)) + 1
        return self[:n_documents], self[n_documents:]

    def batches(self, n_bytes: int) -> list[DocumentStore]:
        """Whole documents, about this many bytes at a time."""
        sizes = self._spans[:, 1]
        firsts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // n_bytes)) + 1
        return [replace(self, _spans=spans) for spans in np.split(self._spans, firsts) if len(spans)]
