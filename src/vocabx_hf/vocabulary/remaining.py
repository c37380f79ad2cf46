"""What the tokens that are left in the answers stand for, and so what would save more."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from tokenizers import Tokenizer

from vocabx_hf.corpus.rendering.document import Document
from vocabx_hf.protection.detect.free_text import free_spans
from vocabx_hf.protection.detect.keys import Protections
from vocabx_hf.protection.detect.records import Span
from vocabx_hf.tokenizer.checks import spans_of

PARTS = ("structure", "prose", "copied values", "labels")
"""Where two overlap, the later counts."""
_MAX_CHARACTERS = 50_000


def remaining_shares(documents: Sequence[Document], new: Tokenizer, protections: Protections) -> dict[str, float]:
    """By part, the share of the answers' tokens. A token counts for the part in which it ends."""
    documents = [each for each in documents if each.answers() and len(each.text) <= _MAX_CHARACTERS]
    kinds = {key.key: key.kind for key in protections.keys}
    counts: Counter[str] = Counter()
    for document, prose in zip(documents, free_spans(documents, kinds, protections.scanner), strict=True):
        part_at = np.full(len(document.text), -1)
        spans = [("structure", span) for span in document.answers()] + [("prose", span) for span in prose]
        for part, (start, end) in [*spans, *_values(document, protections)]:
            part_at[start:end] = np.maximum(part_at[start:end], PARTS.index(part))
        _, tokens = spans_of(new.encode(document.text, add_special_tokens=False))
        counts.update(PARTS[part_at[end - 1]] for _, end in tokens if part_at[end - 1] >= 0)
    return {part: round(n / counts.total(), 3) for part, n in counts.most_common()}


def _values(document: Document, protections: Protections) -> Iterator[tuple[str, Span]]:
    parts = {
        key.key: "labels" if key.kind == "decision" else "copied values" for key in protections.keys if key.is_protected
    }
    for origin, value in protections.scanner.values(document):
        if value.key in parts:
            yield parts[value.key], (origin + value.start, origin + value.start + len(value.text))
    if protections.copy_finder:
        yield from (("copied values", span) for span in protections.copy_finder.copies(document))
