"""Find the values in answers: those of each format with a known syntax, and the choices that were found in the data.

Answers are scanned and not parsed, so JSON is found at any depth, in a code fence, in a tool call or after a
thinking block. To add a format, subclass `AnswerFormat` and list it in `ANSWER_FORMATS`.
"""

from __future__ import annotations

import functools
import json
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import regex

from vocabx_hf.corpus.documents import Document
from vocabx_hf.tokenizer.patterns import END, UNSPACED, escape, trie

_CHARACTER = r'(?:[^"\\\n]|\\.)'
_KEY = _CHARACTER + "{1,64}+"
_LEAD = rf'(?P<lead>"(?P<key>{_KEY})" ?: {{0,4}})'
_STRING = rf'"(?P<value>{_CHARACTER}*+)"'
# A tag or a label around an object is only its wrapping: the object's members are the values.
_OBJECT_START = rf'\{{ ?"{_KEY}" ?:'

BARE_KEY = "(answer)"
# A longer answer is no label.
_MAX_BARE_LABEL = 80

START_KEY = "(start)"
END_KEY = "(end)"
_WORD_END = rf"(?:(?![\p{{L}}\p{{M}}\p{{N}}_])|(?={UNSPACED})|(?<={UNSPACED}))"
_WORD_START = r"(?<![\p{L}\p{M}\p{N}_ ])"

_NESTING = regex.compile(r'"((?:[^"\\\n]|\\.)*+)"(\s?:\s*+[\[{])?|([\[{])|([\]}])')


class Value(NamedTuple):
    key: str
    format: AnswerFormat
    lead: str
    """The text just before the value and its quotes. The tokenizer finds the value by looking behind for it."""
    text: str
    """The value without its quotes."""
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def lead_start(self) -> int:
        return self.start - len(self.lead) - self.format.quoted


class Conventions(NamedTuple):
    """What decides where a value's token starts and ends."""

    space_joins_digits: bool
    """Whether the base puts a space and the digit after it in one token."""
    quotes_join_value: bool
    """Whether the key holds both strings and literals such as null, so that one token must make the whole choice."""


def _key_of(match: regex.Match[str]) -> str:
    """The key as people would write it, without JSON's escapes."""
    with suppress(ValueError):
        if "\\" in match["key"]:
            return json.loads(f'"{match["key"]}"').encode(errors="replace").decode()
    return match["key"]


class AnswerFormat:
    """The default methods suit a value that follows its lead directly, with or without a space between."""

    pattern: str
    """Finds one value, with the groups `key`, `lead` and `value`. The lead ends where the value starts."""
    value_pattern: str
    """Matches a value after its lead, in the syntax that `tokenizer.patterns` describes."""
    closing: str
    """An example of the text that follows a value."""
    made_up_value = "(of the)"
    min_share = 0.0
    """Prose holds the odd tag or colon. A key counts only if at least this share of the examples has it."""
    quoted = False
    in_list = False

    def values(self, match: regex.Match[str]) -> Iterator[Value]:
        yield Value(_key_of(match), self, match["lead"], match["value"], match.start("value"))

    def rules(self, lead: str, conventions: Conventions) -> list[tuple[str, str]]:
        """(text behind, pattern of the value). A leading space stays with the value where the base has it so."""
        if not lead.endswith(" "):
            return [(lead, self.value_pattern)]
        if conventions.space_joins_digits:
            return [(lead[:-1], " " + self.value_pattern)]
        return [(lead[:-1], " (?![0-9])" + self.value_pattern), (lead, "(?=[0-9])" + self.value_pattern)]

    def in_context(self, lead: str, text: str, conventions: Conventions) -> tuple[str, str, str]:
        """(text before, pre-token, text after) of a value, as `rules` isolates it."""
        if lead.endswith(" ") and (conventions.space_joins_digits or text[0] not in "0123456789"):
            return lead[:-1], " " + text, self.closing
        return lead, text, self.closing


class JsonString(AnswerFormat):
    pattern = _LEAD + _STRING
    value_pattern = f'"{_CHARACTER}*"'
    closing = "}"
    quoted = True

    def rules(self, lead: str, conventions: Conventions) -> list[tuple[str, str]]:
        return super().rules(lead, conventions) if conventions.quotes_join_value else [(lead + '"', _CHARACTER + "+")]

    def in_context(self, lead: str, text: str, conventions: Conventions) -> tuple[str, str, str]:
        if conventions.quotes_join_value:
            return super().in_context(lead, f'"{text}"', conventions)
        return lead + '"', text, '"]'


class JsonLiteral(AnswerFormat):
    value_pattern = r"(?:-?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?|true|false|null)"
    pattern = f"{_LEAD}(?P<value>{value_pattern})"
    closing = "}"
    made_up_value = "-1"


class JsonItem(AnswerFormat):
    pattern = rf"{_LEAD}\[(?:\s{{0,64}}+{_STRING},?)++(?=\s*+\])"
    quoted = in_list = True

    def values(self, match: regex.Match[str]) -> Iterator[Value]:
        previous = match.end("lead")
        for start, end in match.spans("value"):
            yield Value(_key_of(match), self, match.string[previous : start - 1], match.string[start:end], start)
            previous = end

    def rules(self, lead: str, conventions: Conventions) -> list[tuple[str, str]]:
        return [(lead + '"', rf'{_CHARACTER}+(?="[\s ]{{0,64}}[,\]])')]

    def in_context(self, lead: str, text: str, conventions: Conventions) -> tuple[str, str, str]:
        return lead + '"', text, '"]'


class Tag(AnswerFormat):
    """`<tag>value</tag>`."""

    pattern = rf"(?P<lead><(?P<key>[\w:=.-]{{1,64}}+)>\n?)(?![^<\n]*{_OBJECT_START})(?P<value>[^<\n]++)(?=\n?</)"
    value_pattern = r"[^<\n]+(?=\n?</)"
    closing = "</"
    min_share = 0.02


class LabelledLine(AnswerFormat):
    """`Label: value` on a line of its own, with or without Markdown's bullets and bold type."""

    pattern = (
        r"(?<![^\n])(?:[-*] )?(?P<lead>\*{0,2}(?P<key>\p{L}[\p{L}\p{M}\p{N} _-]{0,39}+)\*{0,2}(?::\*{0,2} |：))"
        rf"(?![^\n]*{_OBJECT_START})(?P<value>[^\s{{\[][^\n]*+)"
    )
    value_pattern = r"[^\n]+"
    closing = "\n"
    min_share = 0.05


class BareLabel(AnswerFormat):
    """An answer that is nothing but a label. It has no lead, so `boundaries` lists the known labels in its pattern."""

    min_share = 0.5

    def whole_answer(self, answer: str) -> Iterator[Value]:
        label = answer.strip()
        if 0 < len(label) <= _MAX_BARE_LABEL and "\n" not in label:
            start = answer.index(label)
            yield Value(BARE_KEY, self, answer[:start], label, start)

    def in_context(self, lead: str, text: str, conventions: Conventions) -> tuple[str, str, str]:
        return (lead[:-1], " " + text, "") if lead.endswith(" ") else (lead, text, "")


@dataclass(eq=False)
class Choice(AnswerFormat):
    """A decision that was found in the data. It has no known syntax, so it is recognised by its labels."""

    key: str
    leads: tuple[str, ...]
    labels: frozenset[str]
    closings: frozenset[str]
    """Each character that was seen after a label, and "" for the answer's end."""
    edge: str = ""
    """A label with no text of its own before it counts only at the answer's start, or at its end."""

    def __post_init__(self) -> None:
        self.closing = min(self.closings).replace("\0", "")
        self.value_pattern = trie(self.labels) + _WORD_END
        if self.leads[0] == " " and "\0" not in self.closings:  # To the tokenizer, the label could be any word.
            self.value_pattern += f"(?={'|'.join(escape(each) or END for each in sorted(self.closings))})"
        first, *others = (escape(lead) or _WORD_START for lead in self.leads)
        first = {START_KEY: rf"\A{first}", END_KEY: rf"{first}(?={self.value_pattern}\W*\Z)"}.get(self.edge, first)
        self._finder = regex.compile(f"(?P<lead>{'|'.join([first, *others])})(?P<value>{self.value_pattern})")

    def keeping(self, admits: Callable[[str], bool]) -> Choice:
        """With only the labels that may be written into the tokenizer."""
        return replace(self, labels=frozenset(filter(admits, self.labels)))

    def find(self, answer: str) -> Iterator[Value]:
        for match in self._finder.finditer(answer):
            yield Value(self.key, self, match["lead"], match["value"], match.start("value"))

    def rules(self, lead: str, conventions: Conventions) -> list[tuple[str, str]]:
        return super().rules(lead, conventions) if lead else [("", _WORD_START + self.value_pattern)]


BARE = BareLabel()
ANSWER_FORMATS: list[AnswerFormat] = [JsonString(), JsonLiteral(), JsonItem(), Tag(), LabelledLine()]
"""Where several match at one place, the first wins."""


def scan(answer: str) -> Iterator[Value]:
    """The values in an answer that holds no added token.

    >>> [(value.key, value.text) for value in scan('{"a": {"b": 1, "c": ["x"]}}')]
    [('b', '1'), ('c', 'x')]
    """
    match = None
    for match in _scanner(tuple(ANSWER_FORMATS)).finditer(answer):
        yield from next(form for i, form in enumerate(ANSWER_FORMATS) if match.start(f"f{i}") >= 0).values(match)
    if match is None:
        yield from BARE.whole_answer(answer)


@functools.cache
def _scanner(formats: tuple[AnswerFormat, ...]) -> regex.Pattern[str]:
    """An empty group ends each alternative, and tells which one matched."""
    return regex.compile("|".join(f"(?:{each.pattern})(?P<f{i}>)" for i, each in enumerate(formats)))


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
        for start, end in document.written():
            if (thought := text.rfind("</think>", start, end)) >= 0:
                start = thought + len("</think>")
            for edge, resume in [*(match.span() for match in self.added.finditer(text, start, end)), (end, end)]:
                if start < edge:
                    yield start, text[start:edge]
                start = resume

    def values(self, document: Document) -> Iterator[Value]:
        """Each value, with its place in the document's text."""
        for offset, answer in self.answers(document):
            keyed = (value for value in self.keyed(answer) if not (document.is_plain and value.format is BARE))
            for value in chain(keyed, *(choice.find(answer) for choice in self.choices)):
                yield Value(value.key, value.format, value.lead, value.text, offset + value.start)

    def keyed(self, answer: str) -> Iterator[Value]:
        if not self.paths:
            return scan(answer)
        return (value._replace(key=path) if path in self.paths else value for path, value in with_paths(answer))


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
