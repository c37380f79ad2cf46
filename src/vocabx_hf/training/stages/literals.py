"""Find what no rewording of an answer may change, beside its keys, names and numbers: code, choices and results."""

from __future__ import annotations

import regex

from vocabx_hf.protection.free_text import CODE_MARK, is_prose

_FENCED = regex.compile(r"(?s)```.*?(?:```|\Z)")
_INLINE = regex.compile(r"(?<!`)`[^`\n]++`|\\boxed(\{(?:[^{}]++|(?1))*+\})")
# A vowel that starts a sentence is a word, as `I` is anywhere.
_LETTER = regex.compile(r"(?<![\p{Lu}\p{Ll}'’.-])(?!I|(?<=\A|[.!?:] |[\n\"])[AEOUY] )[A-Z](?!\.?[\p{Lu}\p{Ll}'’-])")

_NUMBER = regex.compile(r"(?:(?<![\p{Lu}\p{Ll}\d)%])[-−]\p{Sc}?)?(?<!\^)\d++(?:[.,/:]\d++)*+")
_NOTATION = regex.compile(r"\p{Sc}|,(?=\d{3}(?!\d))")
_SENTENCE_END = regex.compile(r"[.!?]\s|[\n。！？]")

# SQL can read like prose, or like a sum. A sentence would start with one capital.
_QUERY = regex.compile(r"(?![A-Z][a-z])(?i:select .*? from |delete from |insert into )")
_MARKDOWN = regex.compile(r"\*\*|\A(?:[-*]|\d+\.) ")
# A heading, three words in a row, or a greeting.
_PHRASE = regex.compile(r"\A#+ \p{L}|\p{L} \p{Ll}++ \p{Ll}|[!?,:]\Z")
# Code seldom has two words and a full stop. A citation may follow that.
_SENTENCE = regex.compile(r"(?=.*?\p{L}{2} \p{Ll}{2}).*\S[.!?][*_\"”)]*+(?: ?\[[^][]*+\])*+")
_CALCULATION = regex.compile(
    r"""(?<=[\d ])(?:[-+*/x×÷]|\\times|\\cdot|\\div) ?\p{Sc}?\.?\d[^=<>!'"]{0,80}+=[^\w=]*+\d"""
)


def code_of(answer: str) -> tuple[list[str], set[str]]:
    """The fenced blocks in order, and what is in backticks or is boxed as a result."""
    return _FENCED.findall(answer), {match[0] for match in _INLINE.finditer(answer)}


def last_letter(answer: str) -> str | None:
    """The last capital that stands alone, as an option's or a seat's does.

    >>> last_letter("I would not pick A, but B. A Delta seat is free."), last_letter("I'm an M.D.")
    ('B', None)
    """
    return next(reversed(_LETTER.findall(answer)), None)


def result_of(answer: str, prompt: str, ends_in_result: bool = False) -> list[str]:
    """The numbers that the prompt lacks, of the last sentence that has any.

    With `ends_in_result` it is the last sentence with a number, even if the prompt has all of those.

    >>> result_of("She had 5. So she has -7 after 3 days. Good luck!", "3 and 7"), result_of("It is 3.", "3 and 7")
    (['-7'], [])
    """
    known = set(_numbers(prompt))
    for numbers in map(_numbers, reversed(_SENTENCE_END.split(answer))):
        computed = set(numbers) - known
        if computed or (numbers and ends_in_result):
            return sorted(computed or numbers)
    return []


def _numbers(text: str) -> list[str]:
    return [_NOTATION.sub("", number) for number in _NUMBER.findall(text)]


def is_literal(line: str) -> bool:
    """Whether a line is code or a bare value, and neither writing nor the working of a sum.

    >>> [is_literal(line) for line in ("The fare is $4.", "- Check the plan", "Legs: 2 * 4 = 8")]
    [False, False, False]
    >>> [is_literal(line) for line in ("Paris", "#### 8", "WHERE legs * 2 >= 8")]
    [True, True, True]
    """
    if _QUERY.match(line):
        return True
    text = _MARKDOWN.sub("", line)
    is_phrase = _PHRASE.search(text) and not CODE_MARK.search(text)
    return not (is_phrase or is_prose(text) or _SENTENCE.fullmatch(text) or _CALCULATION.search(text))
