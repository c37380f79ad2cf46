"""Find the text that varies: in answers, what is no structure or known value; in prompts, what is no boilerplate."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import regex

from vocabx_hf.corpus.documents import Document, Span
from vocabx_hf.prices import ROLES
from vocabx_hf.protection.answer_formats import AnswerScanner
from vocabx_hf.protection.escapes import unescaped
from vocabx_hf.tokenizer.patterns import UNSPACED

# JSON's keys and constants, tags, the opening of a code fence, and a label with nothing after it.
_MARKUP = regex.compile(
    r'"[^"\n]{1,64}+" ?:|\b(?:true|false|null)\b|</?[\w:=.-]{1,64}+>|```\w*+|^[^:]{1,48}+:\**+\s*+$'
)
_SENTENCE = regex.compile(r"\p{L}[\p{M},]* \p{L}[\p{L}\p{M}'’]*+[\"”')]?[.!?।؟](?![^\s\"”\\<])|\p{L}[。！？]")
_WORDS = regex.compile(rf"\p{{L}}(?:,? [\p{{Ll}}\p{{Lo}}][\p{{L}}\p{{M}}'’]*+){{3}}|{UNSPACED}{{6}}")
CODE_MARK = regex.compile(r"[=<>*_{}\[\]();|]|\w\.\w")
_LETTER_OR_DIGIT = regex.compile(r"[\p{L}\p{N}]")
# A line that occurs word for word in this share of the examples, and in this many, is part of the format.
_FIXED_SHARE = 0.5
_MIN_FIXED_EXAMPLES = 4

LINE = re.compile(r"[^\n]+\n*")
JSON_KEY = re.compile(r'"(\w+)" ?:')
# What this share of the prompts have word for word tells a model nothing, so it need not read it.
BOILERPLATE_SHARE = 0.9


def free_spans(documents: Sequence[Document], kinds: Mapping[str, str], scanner: AnswerScanner) -> list[list[Span]]:
    """Each document's free text. `kinds` gives each judged key's kind."""
    least = max(_FIXED_SHARE * len(documents), _MIN_FIXED_EXAMPLES)
    return _unshared(documents, lambda document: open_text(document, kinds, scanner), least)


def _unshared(documents: Sequence[Document], find: Callable[[Document], Iterable[Span]], n: float) -> list[list[Span]]:
    """Of the spans that `find` gives in each document, those whose text fewer than `n` documents have."""
    found = []
    for document in documents:
        text = document.text
        found.append([(text[start:end], (start, end)) for start, end in find(document)])
    n_examples = Counter(text for spans in found for text in dict(spans))
    return [[span for text, span in spans if n_examples[text] < n] for spans in found]


def prose_spans(documents: Sequence[Document], kinds: Mapping[str, str], scanner: AnswerScanner) -> list[list[Span]]:
    return list(map(prose_among, documents, free_spans(documents, kinds, scanner)))


def prose_among(document: Document, free: Iterable[Span]) -> list[Span]:
    """The free text that is written in a human language, and so could be worded in many ways."""
    text = document.text
    if document.is_plain:  # One comment does not make prose of a whole file of code.
        free = [line.span() for start, end in free for line in LINE.finditer(text, start, end)]
    return [(start, end) for start, end in free if is_prose(text[start:end])]


def is_prose(text: str) -> bool:
    """Whether it holds a sentence, or is a run of words with none of the marks of code. Learning has no other test.

    >>> [is_prose(text) for text in ("Anything else?", "a dog on a red sofa", "select a from b where c > 1")]
    [True, True, False]
    """
    text = unescaped(text)
    return bool(_SENTENCE.search(text) or (_WORDS.search(text) and not CODE_MARK.search(text)))


def open_text(document: Document, kinds: Mapping[str, str], scanner: AnswerScanner) -> Iterator[Span]:
    """The values of free keys, and the lines between values that hold words or numbers."""
    text = document.text
    if document.is_plain and not kinds:
        yield 0, len(text)
        return
    fixed = [match.span() for match in scanner.added.finditer(text)]
    for value in scanner.values(document):
        if value.key in kinds:
            fixed.append((value.lead_start, value.end))
            if kinds[value.key] == "free":
                yield value.start, value.end
    fixed.sort(reverse=True)
    for at, last in document.written():
        while at < last:
            end, resume = fixed.pop() if fixed and fixed[-1][0] < last else (last, last)
            for line in LINE.finditer(text, at, max(at, end)):
                if _LETTER_OR_DIGIT.search(_MARKUP.sub("", line[0])):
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


def record_spans(documents: Sequence[Document]) -> list[list[Span]]:
    """Each document's records that are no boilerplate."""
    return _unshared(documents, _records, BOILERPLATE_SHARE * len(documents))


def keys_of_records(documents: Sequence[Document]) -> set[str]:
    keys: set[str] = set()
    for document, spans in zip(documents, record_spans(documents), strict=True):
        text = document.text
        keys.update(key for span in spans for key in JSON_KEY.findall(text, *span))
    return keys


def _records(document: Document) -> Iterator[Span]:
    """What a model must read in its prompts: tools' definitions and results, and lines of JSON."""
    text = document.text
    for role, start, end in document.spans():
        if role == "tool":  # Whole, since indented definitions share most of their lines.
            yield start, end
        elif role in ("system", "user"):
            yield from (line.span() for line in LINE.finditer(text, start, end) if JSON_KEY.search(line[0]))
