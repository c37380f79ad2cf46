"""Find the free text in what a model writes: all that is neither a format's structure nor a value of a known kind."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import regex

from vocabx_hf.corpus.document import Document
from vocabx_hf.corpus.protect import answer_values

_LINE = regex.compile(r"[^\n]+\n*")
# JSON's keys and constants, tags, the opening of a code fence, and a label with nothing after it.
_MARKUP = regex.compile(
    r'"[^"\\\n]{1,64}+" ?:|\b(?:true|false|null)\b|</?[\w:=.-]{1,64}+>|```\w*+|^[^:]{1,48}+:\**+\s*+$'
)
_LETTER = regex.compile(r"\p{L}")


def free_spans(document: Document, kinds: Mapping[str, str], added: regex.Pattern[str]) -> Iterator[tuple[int, int]]:
    """The values of free keys, and the lines between values that hold words. `kinds` gives each judged key's."""
    text = document.text
    if document.is_plain and not kinds:
        yield 0, len(text)
        return
    fixed = [match.span() for match in added.finditer(text)]
    for origin, value in answer_values(document, added):
        start, end = origin + value.start, origin + value.start + len(value.text)
        if value.key in kinds:
            fixed.append((start - len(value.lead) - (value.form in ("string", "item")), end))
            if kinds[value.key] == "free":
                yield start, end
    fixed.sort(reverse=True)
    for at, last in [(0, len(text))] if document.is_plain else document.answers():
        while at < last:
            end, resume = fixed.pop() if fixed and fixed[-1][0] < last else (last, last)
            for line in _LINE.finditer(text, at, max(at, end)):
                if _LETTER.search(_MARKUP.sub("", line[0])):
                    yield line.span()
            at = max(at, resume)
