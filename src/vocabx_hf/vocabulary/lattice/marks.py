"""Mark each position of the lattice with what kind of text it is in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import regex

from vocabx_hf.corpus.rendering.document import Document
from vocabx_hf.protection.detect.copies import may_be_name
from vocabx_hf.protection.detect.free_text import free_spans, names_in_system_prompts, variable_prompt_spans
from vocabx_hf.protection.detect.keys import Protections
from vocabx_hf.protection.detect.records import Span, record_spans
from vocabx_hf.vocabulary.kernels.jit import Array

COPIED = 1  # in a value that an answer copies
PRIVATE = 2  # in a name from a prompt, or in a template's date
UNTOUCHABLE = COPIED | PRIVATE
ANSWER_EDGE = 4  # an answer starts or ends here
HOLDS_ANSWER_EDGE = 8  # the same, but inside this atom
ANSWER = 16  # in an answer; marked only for a preset that is for training, as are the rest
FREE = 32  # in free text that the model writes
VARIABLE_PROMPT = 64  # in the part of a prompt that varies
RECORD = 128  # in a prompt's JSON or tools, where those vary

_DATE = regex.compile(r"\d{4}-\d\d-\d\d|(?:\d\d? \p{L}{3,9}|\p{L}{3,9} \d\d?,) \d{4}")


class SpanTagger:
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
            read, names = variable_prompt_spans(documents), names_in_system_prompts(documents)
            records = record_spans(documents)
            by_mark = {ANSWER: answers, FREE: free, VARIABLE_PROMPT: read, RECORD: records, PRIVATE: names}
            for mark, found in by_mark.items():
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
        """(mark, start, end) of the copied and the private text."""
        text, protections = document.text, self._protections
        if "copy" in self._kinds.values():
            for offset, value in protections.scanner.values(document):
                if self._kinds.get(value.key) == "copy" and value.text:
                    yield COPIED, offset + value.start, offset + value.start + len(value.text)
        if protections.copy_finder:
            for start, end in protections.copy_finder.copies(document):
                mark = PRIVATE if may_be_name(text[start:end]) else COPIED
                yield mark, start - (self._space_joins_digits and text[start - 1] == " "), end
        if self._dated and not document.is_plain:
            yield from ((PRIVATE, *match.span()) for match in _DATE.finditer(document.parts[0][1]))
