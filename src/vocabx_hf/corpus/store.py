"""Documents kept in a temporary file once they outgrow memory, so that a one-shot iterator can be read again."""

from __future__ import annotations

import marshal
import weakref
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vocabx_hf.corpus.rendering.document import Document

_IN_MEMORY_BYTES = 64 << 20


class _File:
    def __init__(self) -> None:
        self.file = SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self.file.close)


@dataclass(frozen=True)
class DocumentStore:
    """Indexing with a slice, a mask or an array of numbers gives a store that shares the file."""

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
