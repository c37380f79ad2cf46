"""Mark each position of the lattice with what kind of text it is in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import regex

from vocabx_hf.corpus.rendering.document import Document
from vocabx_hf.protection.detect.free_text import Span, free_spans, variable_prompt_spans
from vocabx_hf.protection.detect.keys import Protections
from vocabx_hf.vocabulary.kernels.jit import Array

COPIED = 1  # in a value that an answer copies, or in other text that no new token may touch
SOURCE = 2  # in text that such a value is copied from or with
ANSWER_EDGE = 4  # an answer starts or ends here
HOLDS_ANSWER_EDGE = 8  # the same, but inside this atom
ANSWER = 16  # in an answer; marked only for a preset that enforces a minimum count, as are the rest
FREE = 32  # in free text that the model writes
READ = 64  # in the part of a prompt that varies

_MAX_COPY_DISTANCE = 100_000
_DATE = regex.compile(r"\d{4}-\d\d-\d\d|(?:\d\d? \p{L}{3,9}|\p{L}{3,9} \d\d?,) \d{4}")


class Marker:
    def __init__(self, protections: Protections, by_role: bool, space_joins_digits: bool, dated: bool) -> None:
        """`dated` says that the chat template prints today's date, which will be another when the model is served."""
        self._protections, self._by_role, self._dated = protections, by_role, dated
        self._space_joins_digits = space_joins_digits
        self._kinds = {key.key: key.kind for key in protections.keys}

    def marks(self, documents: Sequence[Document], origins: Sequence[int], starts: Array, ends: Array) -> Array:
        """The documents lie end to end at `origins`, and each position runs from its start to its end."""
        spans: dict[int, list[Span]] = defaultdict(list)
        if self._by_role:
            free = free_spans(documents, self._kinds, self._protections.scanner)
            answers = [document.answers() for document in documents]
            for mark, found in ((ANSWER, answers), (FREE, free), (READ, variable_prompt_spans(documents))):
                spans[mark] = [(at + a, at + b) for at, each in zip(origins, found, strict=False) for a, b in each]
        edges = []
        for document, origin in zip(documents, origins, strict=False):
            edges += [origin + edge for answer in document.answers() for edge in answer]
            for mark, start, end in self._untouchable(document):
                spans[mark].append((origin + start, origin + end))

        marks = np.zeros(len(starts), np.uint8)
        for mark, marked in spans.items():
            if marked:
                lefts, rights = np.array(marked).T
                depth = np.zeros(len(marks) + 1, np.int32)
                np.add.at(depth, np.searchsorted(ends, lefts, side="right"), 1)
                np.add.at(depth, np.searchsorted(starts, rights), -1)
                marks[np.cumsum(depth[:-1]) > 0] |= mark
        edge = np.array(edges, np.int32)
        holder = np.maximum(np.searchsorted(starts, edge, side="right") - 1, 0)
        marks[holder[edge == starts[holder]]] |= ANSWER_EDGE
        marks[holder[(edge > starts[holder]) & (edge < ends[holder])]] |= HOLDS_ANSWER_EDGE
        return marks

    def _untouchable(self, document: Document) -> Iterator[tuple[int, int, int]]:
        """(mark, start, end) of the copied text, and of where it comes from."""
        text, protections = document.text, self._protections
        for offset, value in protections.scanner.values(document) if "copy" in self._kinds.values() else ():
            if self._kinds.get(value.key) == "copy" and value.text:
                limit = offset or value.start
                source = text.rfind(value.text, max(limit - _MAX_COPY_DISTANCE, 0), limit)
                for mark, at in ((COPIED, offset + value.start), (SOURCE, source)):
                    if at >= 0:
                        yield mark, at, at + len(value.text)
        for (start, end), run in protections.copy_finder.copies(document) if protections.copy_finder else ():
            yield COPIED, start - (self._space_joins_digits and text[start - 1] == " "), end
            yield SOURCE, *run
        if self._dated and not document.is_plain:
            yield from ((COPIED, *match.span()) for match in _DATE.finditer(document.parts[0][1]))
