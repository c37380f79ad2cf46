"""Mark each position of the lattice with what kind of text it is in."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import regex

from vocabx_hf.corpus.documents import Document, Span
from vocabx_hf.prices import GENERATED_ROLES
from vocabx_hf.protection.free_text import free_spans, prose_among, record_spans, variable_prompt_spans
from vocabx_hf.protection.keys import Protections
from vocabx_hf.vocabulary.kernels import Array

COPIED = 1  # in a value that an answer copies
PRIVATE = 2  # in what may be a name, or in a template's date
UNTOUCHABLE = COPIED | PRIVATE
ANSWER_EDGE = 4  # an answer starts or ends here
HOLDS_ANSWER_EDGE = 8  # the same, but inside this atom
ANSWER = 16  # in an answer; marked only for a preset that is for training, as are the rest
FREE = 32  # in free text that the model writes
VARIABLE_PROMPT = 64  # in the part of a prompt that varies
RECORD = 128  # in a prompt's JSON or tools, where those vary
PROMPT = 256  # in any part of a prompt
GIVEN_PROSE = 512  # in prose that will be trained on as people worded it
OPENS_STRING = 1024  # the first of free text that stands in quotes
MARK_TYPE = np.uint16

_DATE = regex.compile(r"\d{4}-\d\d-\d\d|(?:\d\d? \p{L}{3,9}|\p{L}{3,9} \d\d?,) \d{4}")
_BETWEEN_ESCAPED_LETTERS = regex.compile(r"(?s)\\u[0-9a-fA-F]{4}(*SKIP)(*FAIL)|.[^\\]*+")


@dataclass(frozen=True)
class SpanTagger:
    protections: Protections
    by_role: bool
    space_joins_digits: bool
    dated: bool
    """Whether the chat template prints today's date, which will be another when the model is served."""
    own_answers: bool = True
    """Whether the model will train on its own wording of the answers. Plain text it cannot reword."""

    def marks(self, documents: Sequence[Document], origins: Sequence[int], starts: Array, ends: Array) -> Array:
        """The documents lie end to end at `origins`, and each position runs from its start to its end."""
        spans: dict[int, list[Span]] = defaultdict(list)
        if self.by_role:
            free = free_spans(documents, self.protections.kinds, self.protections.scanner)
            answers = [document.answers() for document in documents]
            by_mark = {
                ANSWER: answers,
                FREE: free,
                GIVEN_PROSE: list(map(self._given_prose, documents, free)),
                OPENS_STRING: list(map(_string_starts, documents, free)),
                PROMPT: [[(a, b) for role, a, b in each.spans() if role not in GENERATED_ROLES] for each in documents],
                VARIABLE_PROMPT: variable_prompt_spans(documents),
                RECORD: record_spans(documents),
            }
            for mark, found in by_mark.items():
                spans[mark] = [(at + a, at + b) for at, each in zip(origins, found, strict=False) for a, b in each]
        edges = []
        for document, origin in zip(documents, origins, strict=False):
            edges += [origin + edge for answer in document.answers() for edge in answer]
            for mark, start, end in self._untouchable(document):
                spans[mark].append((origin + start, origin + end))

        marks = np.zeros(len(starts), MARK_TYPE)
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

    def _given_prose(self, document: Document, free: list[Span]) -> list[Span]:
        """Without its escaped letters. It takes a macro to make a word of those, and a word is no phrase."""
        prose = prose_among(document, free) if document.is_plain or not self.own_answers else []
        text = document.text
        return [match.span() for span in prose for match in _BETWEEN_ESCAPED_LETTERS.finditer(text, *span)]

    def _untouchable(self, document: Document) -> Iterator[tuple[int, int, int]]:
        """(mark, start, end) of the copied and the private text."""
        text, protections = document.text, self.protections
        if "copy" in self.protections.kinds.values():
            for value in protections.scanner.values(document):
                if self.protections.kinds.get(value.key) == "copy" and value.text:
                    yield COPIED, value.start, value.end
        if protections.copy_finder:
            for start, end in protections.copy_finder.copies(document):
                yield COPIED, start - (self.space_joins_digits and text[start - 1] == " "), end
        if protections.names:
            yield from ((PRIVATE, *span) for span in protections.names.private_spans(document))
        if self.dated and not document.is_plain:
            yield from ((PRIVATE, *match.span()) for match in _DATE.finditer(document.parts[0][1]))


def _string_starts(document: Document, free: list[Span]) -> list[Span]:
    text = document.text
    return [(start, start + 1) for start, end in free if start < end and text[start - 1 : start] == '"']
