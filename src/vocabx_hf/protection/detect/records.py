"""Find the records that a model must read in its prompts: tools' definitions and results, and lines of JSON."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from vocabx_hf.corpus.rendering.document import Document

Span = tuple[int, int]

LINE = re.compile(r"[^\n]+\n*")
JSON_KEY = re.compile(r'"(\w+)" ?:')
# What this share of the prompts have word for word tells a model nothing, so it need not read it.
BOILERPLATE_SHARE = 0.9


def record_spans(documents: Sequence[Document]) -> list[list[Span]]:
    """Each document's records that are no boilerplate."""
    found = [list(_records(document)) for document in documents]
    n_examples = Counter(text for records in found for text in {text for text, _ in records})
    most = BOILERPLATE_SHARE * len(documents)
    return [[span for text, span in records if n_examples[text] < most] for records in found]


def keys_of_records(documents: Sequence[Document]) -> set[str]:
    return {
        key
        for document, spans in zip(documents, record_spans(documents), strict=True)
        for text in [document.text]
        for span in spans
        for key in JSON_KEY.findall(text, *span)
    }


def _records(document: Document) -> Iterator[tuple[str, Span]]:
    text = document.text
    for role, start, end in document.spans():
        if role == "tool":  # Whole, since indented definitions share most of their lines.
            yield text[start:end], (start, end)
        elif role in ("system", "user"):
            yield from ((line[0], line.span()) for line in LINE.finditer(text, start, end) if JSON_KEY.search(line[0]))
