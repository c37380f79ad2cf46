"""The members of JSON objects: strings, literals, and lists of strings."""

from __future__ import annotations

from collections.abc import Iterator

import regex

from vocabx_hf.protection.answer_formats.interface import AnswerFormat, Conventions, Value, key_of

_CHARACTER = r'(?:[^"\\\n]|\\.)'
_KEY = _CHARACTER + "{1,64}+"
_LEAD = rf'(?P<lead>"(?P<key>{_KEY})" ?: {{0,4}})'
_STRING = rf'"(?P<value>{_CHARACTER}*+)"'
OBJECT_START = rf'\{{ ?"{_KEY}" ?:'
"""A tag or a label around an object is only its wrapping: the object's members are the values."""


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
            yield Value(key_of(match), self, match.string[previous : start - 1], match.string[start:end], start)
            previous = end

    def rules(self, lead: str, conventions: Conventions) -> list[tuple[str, str]]:
        return [(lead + '"', rf'{_CHARACTER}+(?="[\s ]{{0,64}}[,\]])')]

    def in_context(self, lead: str, text: str, conventions: Conventions) -> tuple[str, str, str]:
        return lead + '"', text, '"]'
