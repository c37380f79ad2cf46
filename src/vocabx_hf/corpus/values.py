"""Find the keyed values in an answer: JSON members and list items, tags, `Label: value` lines, bare labels.

Answers are scanned, not parsed, so JSON is found at any depth, in a code fence, in a tool call or after a
thinking block. Like the tokenizer's cuts, the scan sees keys and not paths.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import regex

BARE_KEY = "(answer)"
_MAX_BARE_LENGTH = 80

Form = Literal["string", "literal", "item", "tag", "line", "bare"]

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
LITERAL = r"(?:-?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?|true|false|null)"
_KEYED = regex.compile(
    rf'(?P<lead>"(?P<key>[^"\\\n]{{1,64}}+)" ?: {{0,4}})'
    rf"(?:(?P<string>{_STRING})|(?P<literal>{LITERAL})"
    rf"|\[(?:\s{{0,64}}+(?P<item>{_STRING}),?)++(?=\s*+\]))"
    r"|(?P<lead><(?P<key>[\w:=.-]{1,64}+)>\n?)(?P<tag>[^<\n]++)(?=\n?</)"
    r"|(?<![^\n])(?:[-*] )?(?P<lead>\*{0,2}(?P<key>\p{L}[\p{L}\p{M}\p{N} _-]{0,39}+)\*{0,2}(?::\*{0,2} |：))"
    r"(?P<line>[^\s{\[][^\n]*+)"
)
_FORMS: tuple[Form, ...] = ("string", "literal", "tag", "line")


@dataclass(frozen=True, slots=True)
class Value:
    key: str
    form: Form
    lead: str
    """The text just before the value and its quotes, by which a cut finds it."""
    text: str
    """The value without its quotes."""
    start: int


def scan(answer: str) -> Iterator[Value]:
    """The values in an answer that holds no added token.

    >>> [(value.key, value.text) for value in scan('{"a": {"b": 1, "c": ["x"]}}')]
    [('b', '1'), ('c', 'x')]
    """
    found = False
    for match in _KEYED.finditer(answer):
        found = True
        key = match["key"]
        previous = match.end("lead")
        for start, end in match.spans("item"):
            yield Value(key, "item", answer[previous:start], answer[start + 1 : end - 1], start + 1)
            previous = end - 1
        for form in _FORMS:
            if match[form] is not None:
                quote = int(form == "string")
                start, end = match.start(form) + quote, match.end(form) - quote
                yield Value(key, form, match["lead"], answer[start:end], start)
    label = answer.strip()
    if not found and 0 < len(label) <= _MAX_BARE_LENGTH and "\n" not in label:
        start = answer.index(label)
        yield Value(BARE_KEY, "bare", answer[:start], label, start)
