"""Encode held-out rows with both tokenizers, and count what changed."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import regex

from vocabx_hf.corpus.document import Document
from vocabx_hf.corpus.protect import Finding, answer_values
from vocabx_hf.corpus.shelf import Shelf
from vocabx_hf.progress import track
from vocabx_hf.vocabulary.checks import token_spans

_BATCH_BYTES = 1 << 19
Spans = list[tuple[int, int]]


@dataclass
class Tally:
    before: Counter[str] = field(default_factory=Counter)
    after: Counter[str] = field(default_factory=Counter)
    saved: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Tokens saved by (field, kind of new token)."""
    exceptions: Counter[str] = field(default_factory=Counter)


def count_tokens(
    documents: Shelf,
    base: Any,
    new: Any,
    kinds: Mapping[int, str],
    findings: Sequence[Finding],
    added: regex.Pattern[str],
) -> Tally:
    """`kinds` gives the kind of each new token, by id."""
    tally = Tally()
    protected = {finding.key: finding.kind for finding in findings if finding.is_protected}
    for batch in in_batches(documents):
        texts = [document.text for document in batch]
        for document, (_, old_spans), (ids, spans) in zip(
            batch, token_spans(base, texts), token_spans(new, texts), strict=True
        ):
            old_ends, ends = [end for _, end in old_spans], [end for _, end in spans]
            for name, start, end in document.spans():
                tally.before[name] += n_ending_in(old_ends, start, end)
                tally.after[name] += n_ending_in(ends, start, end)
                for i in range(bisect_right(ends, start), bisect_right(ends, end)):
                    if ids[i] in kinds:
                        tally.saved[name, kinds[ids[i]]] += n_ending_in(old_ends, *spans[i]) - 1
            for start, _ in document.answers():
                tally.exceptions["crossed_boundaries"] += _crosses(spans, start) and not _crosses(old_spans, start)
            for origin, value in answer_values(document, added) if protected else ():
                if value.key in protected and value.text:
                    start = origin + value.start
                    _check_value(tally, document.text, spans, start, start + len(value.text), protected[value.key])
    return tally


def in_batches(documents: Shelf) -> Iterator[list[Document]]:
    """`tokenizers` takes up to a kilobyte a token, so a huge row goes in parts. Each cut may add a token or two."""
    batches = documents.batches(_BATCH_BYTES)
    for batch in map(list, track(batches, "Measuring", len(batches))):
        if whole := [document for document in batch if len(document.text) <= _BATCH_BYTES]:
            yield whole
        for document in (document for document in batch if len(document.text) > _BATCH_BYTES):
            for name, text in document.parts:
                for at in range(0, len(text), _BATCH_BYTES):
                    yield [Document(((name, text[at : at + _BATCH_BYTES]),))]


def n_ending_in(ends: list[int], start: int, end: int) -> int:
    return bisect_right(ends, end) - bisect_right(ends, start)


def _crosses(spans: Spans, edge: int) -> bool:
    i = bisect_left(spans, (edge, edge))
    return i > 0 and spans[i - 1][1] > edge


def _check_value(tally: Tally, text: str, spans: Spans, start: int, end: int, kind: str) -> None:
    first, last = max(bisect_right(spans, (start, len(text))) - 1, 0), bisect_left(spans, (end, end)) - 1
    # The value's own leading space and quotes may share its token.
    if (text[spans[first][0] : start] + text[end : spans[last][1]]).strip(' "'):
        tally.exceptions["crossed_values"] += 1
    elif kind == "decision" and last > first:
        tally.exceptions["split_decisions"] += 1
