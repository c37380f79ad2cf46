"""Find the values in a document's answers: those of the known formats, and the choices found in the data."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import regex

from vocabx_hf.corpus.rendering.document import Document
from vocabx_hf.protection.answer_formats import BARE, scan
from vocabx_hf.protection.answer_formats.choice import Choice
from vocabx_hf.protection.answer_formats.interface import Value

_NESTING = regex.compile(r'"((?:[^"\\\n]|\\.)*+)"(\s?:\s*+[\[{])?|([\[{])|([\]}])')


@dataclass(frozen=True)
class AnswerScanner:
    added: regex.Pattern[str]
    """Matches the tokenizer's added tokens."""
    paths: frozenset[str] = frozenset()
    """The JSON keys that go by their dotted paths, since their names recur elsewhere."""
    choices: Sequence[Choice] = ()

    def answers(self, document: Document) -> Iterator[tuple[int, str]]:
        """The answers' text between added tokens and outside thinking blocks, and where each part starts.

        A plain text may be a request and its answer run together, as by a `formatting_func`, so all of it counts.
        """
        text = document.text
        for start, end in [(0, len(text))] if document.is_plain else document.answers():
            if (thought := text.rfind("</think>", start, end)) >= 0:
                start = thought + len("</think>")
            for edge, resume in [*(match.span() for match in self.added.finditer(text, start, end)), (end, end)]:
                if start < edge:
                    yield start, text[start:edge]
                start = resume

    def values(self, document: Document) -> Iterator[tuple[int, Value]]:
        """Each value, with the offset that its `start` counts from."""
        for offset, answer in self.answers(document):
            for value in self.keyed(answer):
                if not (document.is_plain and value.format is BARE):
                    yield offset, value
            for choice in self.choices:
                yield from ((offset, value) for value in choice.find(answer))

    def keyed(self, answer: str) -> Iterator[Value]:
        if not self.paths:
            return scan(answer)
        return (replace(value, key=path) if path in self.paths else value for path, value in with_paths(answer))


def with_paths(answer: str) -> Iterator[tuple[str, Value]]:
    """
    >>> [path for path, _ in with_paths('{"a": [{"b": 1}], "b": ["x"]}')]
    ['a.b', 'b']
    """
    places, parents, stack = [0], [""], [""]
    for match in _NESTING.finditer(answer):
        if match[2] or match[3]:
            stack.append(f"{stack[-1]}{match[1]}."[:256] if match[2] else stack[-1])
        elif match[4] and len(stack) > 1:
            stack.pop()
        places.append(match.end())
        parents.append(stack[-1])
    for value in scan(answer):
        parent = parents[bisect_right(places, value.start) - 1]
        yield (parent[:-1] if value.format.in_list else parent + value.key), value
