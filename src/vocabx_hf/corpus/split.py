"""Render the rows, drop the duplicates, and set a few aside to measure on."""

from __future__ import annotations

import hashlib
import heapq
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

from vocabx_hf.corpus.document import Document
from vocabx_hf.corpus.render import Renderer
from vocabx_hf.errors import VocabXError
from vocabx_hf.progress import track

HELD_OUT_SHARE = 0.02
MAX_HELD_OUT = 2_000


@dataclass(frozen=True)
class Corpus:
    learning: list[Document]
    held_out: list[Document]
    n_rows: int
    n_duplicates: int


def make_corpus(
    rows: Iterable[Any],
    eval_rows: Iterable[Any] | None,
    renderer: Renderer,
    seed: int,
    length: int | None = None,
) -> Corpus:
    documents, n_rows = _distinct(rows, renderer, seed, "training", length)
    n_duplicates = n_rows - len(documents)
    if eval_rows is None:
        n_held_out = min(int(HELD_OUT_SHARE * len(documents)), MAX_HELD_OUT)
        held_out = [documents.pop(digest) for digest in heapq.nsmallest(n_held_out, documents)]
    else:
        evaluation, _ = _distinct(eval_rows, renderer, seed, "evaluation", None)
        held_out = [document for digest, document in evaluation.items() if digest not in documents]
    return Corpus(list(documents.values()), held_out, n_rows, n_duplicates)


def _distinct(
    rows: Iterable[Any], renderer: Renderer, seed: int, name: str, length: int | None
) -> tuple[dict[bytes, Document], int]:
    if isinstance(rows, (str, bytes, PathLike, Mapping)) or not isinstance(rows, Iterable):
        raise VocabXError(
            f"The {name} data is a single {type(rows).__name__}. Pass an iterable of rows, such as a list or "
            "one split of a data set."
        )
    documents: dict[bytes, Document] = {}
    n_rows = 0
    for n_rows, row in enumerate(track(_unbatched(rows), "Reading rows", length), 1):
        try:
            document = renderer.render(row)
        except VocabXError as error:
            raise VocabXError(f"Row {n_rows} of the {name} data: {error}") from error
        digest = hashlib.blake2b(f"{seed} {document.text}".encode(), digest_size=16).digest()
        documents.setdefault(digest, document)
    if not any(document.text.strip() for document in documents.values()):
        raise VocabXError(f"The {name} data is empty: it has no row with any text. Check the path and the split.")
    return documents, n_rows


def _unbatched(rows: Iterable[Any]) -> Iterator[Any]:
    """As in `tokenizers`, an item may be a batch. A list of messages is one chat."""
    for item in rows:
        if isinstance(item, (str, bytes, Mapping)) or not isinstance(item, Iterable):
            yield item
        elif (batch := list(item)) and isinstance(batch[0], Mapping) and "role" in batch[0]:
            yield {"messages": batch}
        else:
            yield from batch
