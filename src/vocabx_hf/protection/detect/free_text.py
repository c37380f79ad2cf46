"""Find free text: in answers, what is neither structure nor a value of a known kind; in prompts, what varies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import regex

from vocabx_hf.corpus.rendering.document import Document
from vocabx_hf.prices import ROLES
from vocabx_hf.protection.detect.records import BOILERPLATE_SHARE, LINE, Span
from vocabx_hf.protection.detect.scanning import AnswerScanner

# JSON's keys and constants, tags, the opening of a code fence, and a label with nothing after it.
_MARKUP = regex.compile(
    r'"[^"\n]{1,64}+" ?:|\b(?:true|false|null)\b|</?[\w:=.-]{1,64}+>|```\w*+|^[^:]{1,48}+:\**+\s*+$'
)
_NAME = regex.compile(r"(?<![.!?] |\n|\p{L})\p{Lu}\p{Ll}++")
_LETTER = regex.compile(r"\p{L}")
# A line that occurs word for word in this share of the examples, and in this many, is part of the format.
_FIXED_SHARE, _MIN_FIXED_EXAMPLES = 0.5, 4


def free_spans(documents: Sequence[Document], kinds: Mapping[str, str], scanner: AnswerScanner) -> list[list[Span]]:
    """Each document's free text. `kinds` gives each judged key's kind."""
    found = [
        [(document.text[start:end], (start, end)) for start, end in _prose(document, kinds, scanner)]
        for document in documents
    ]
    n_examples = Counter(text for spans in found for text in dict(spans))
    least = max(_FIXED_SHARE * len(documents), _MIN_FIXED_EXAMPLES)
    return [[span for text, span in spans if n_examples[text] < least] for spans in found]


def _prose(document: Document, kinds: Mapping[str, str], scanner: AnswerScanner) -> Iterator[Span]:
    """The values of free keys, and the lines between values that hold words."""
    text = document.text
    if document.is_plain and not kinds:
        yield 0, len(text)
        return
    fixed = [match.span() for match in scanner.added.finditer(text)]
    for origin, value in scanner.values(document):
        start, end = origin + value.start, origin + value.start + len(value.text)
        if value.key in kinds:
            fixed.append((start - len(value.lead) - value.format.quoted, end))
            if kinds[value.key] == "free":
                yield start, end
    fixed.sort(reverse=True)
    for at, last in [(0, len(text))] if document.is_plain else document.answers():
        while at < last:
            end, resume = fixed.pop() if fixed and fixed[-1][0] < last else (last, last)
            for line in LINE.finditer(text, at, max(at, end)):
                if _LETTER.search(_MARKUP.sub("", line[0])):
                    yield line.span()
            at = max(at, resume)


def variable_prompt_spans(documents: Sequence[Document]) -> list[list[Span]]:
    """Each document's prompt text that the model must read: all but the lines that many examples share."""
    found = [
        [
            (line[0], role, line.span())
            for role, start, end in document.spans()
            if role not in ("assistant", "text")
            for line in LINE.finditer(text, start, end)
        ]
        for document in documents
        for text in [document.text]
    ]
    n_examples = Counter(line for lines in found for line in {line for line, _, _ in lines})
    # Several tasks may each have a system prompt of their own. A user's line that only some examples have is evidence.
    most = max(BOILERPLATE_SHARE * len(documents), _MIN_FIXED_EXAMPLES)
    least = dict.fromkeys(ROLES, most) | {"system": _MIN_FIXED_EXAMPLES}
    return [[span for line, role, span in lines if n_examples[line] < least[role]] for lines in found]


def names_in_system_prompts(documents: Sequence[Document]) -> list[list[Span]]:
    """The capitalised words inside sentences of a system prompt that only some examples have, such as a customer's."""
    found = [
        [
            match
            for role, start, end in document.spans()
            if role == "system"
            for match in _NAME.finditer(text, start, end)
        ]
        for document in documents
        for text in [document.text]
    ]
    n_examples = Counter(word for matches in found for word in {match[0] for match in matches})
    most = BOILERPLATE_SHARE * len(documents)
    return [[match.span() for match in matches if n_examples[match[0]] < most] for matches in found]
