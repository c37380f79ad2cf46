"""Whether a model's answer says all that is true in the given one. Only prose may differ, and not in its values."""

from __future__ import annotations

from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

import regex

from vocabx_hf.corpus.documents import Document
from vocabx_hf.measure.scoring import final_answer, json_values
from vocabx_hf.measure.writing import invented_values, n_repeated_phrases
from vocabx_hf.protection.answer_formats import BARE
from vocabx_hf.protection.escapes import unescaped
from vocabx_hf.protection.free_text import is_prose, open_text
from vocabx_hf.protection.keys import Protections

# Where this share of the answers lead up to a number, the last one is the result even if the prompt has it too.
_MIN_RESULT_SHARE = 0.5

_NUMBER = regex.compile(r"(?:(?<![\w)%])[-−])?\d++(?:[.,/:]\d++)*+")
_ENDS_IN_NUMBER = regex.compile(r"(?r)\d\W*+")
_AMOUNT = regex.compile(r"-?\p{Sc}?\d++(?:[.,/:]\d++)*+%?")
_CALCULATION = regex.compile(r"""(?<=[\d ])[-+*/x×÷] ?\p{Sc}?\.?\d[^='"]{0,80}+=\W*+\d""")
_SENTENCE_END = regex.compile(r"[.!?]\s|[\n。！？]")
_CODE = regex.compile(r"(?s)```.*?(?:```|\Z)|`[^`\n]++`")
_CASELESS = regex.compile(r"[\p{Lo}\p{Georgian}]")


class KeyedValue(NamedTuple):
    key: str
    text: str | None
    """None for free text, which may be worded in any way."""
    start: int


class Faithfulness:
    def __init__(self, protections: Protections, given: Iterable[tuple[str, str]]) -> None:
        """`given` holds each prompt with its answer, and `protections` were found in those."""
        assert protections.names
        self._scanner, self._kinds, self._names = protections.scanner, protections.kinds, protections.names
        have_results = [bool(_ENDS_IN_NUMBER.match(text) or _result(unescaped(text), prompt)) for prompt, text in given]
        self._computes = fmean(have_results or [0]) >= _MIN_RESULT_SHARE

    def values(self, text: str) -> list[KeyedValue]:
        """In order. A whole answer is one only if it is a label or is copied, as after a thinking block."""
        found = [
            KeyedValue(value.key, None if self._kinds[value.key] == "free" else value.text, value.start)
            for value in self._scanner.values(as_document(text))
            if value.key in self._kinds and not (value.format is BARE and self._kinds[value.key] == "free")
        ]
        return sorted(found, key=lambda value: value.start)

    def holds(self, text: str, prompt: str, reference: str) -> bool:
        """For an answer that has the reference's `values`."""
        has_form = (json_values(text) is None) == (json_values(reference) is None)
        has_form &= text.count("</think>") == reference.count("</think>")
        if not (has_form and self._has_same_literals(text, reference)):
            return False
        text, prompt, reference = map(unescaped, (text, prompt, reference))
        result = _result(reference, prompt, self._computes)
        return (
            n_repeated_phrases(text) <= n_repeated_phrases(reference)
            and not self._has_values_beyond(text, f"{prompt}\n{reference}", prompt)
            and not self._has_values_beyond(reference, text, prompt)
            and (not result or _result(text, prompt, self._computes) == result)
        )

    def has_caseless_names(self, text: str, prompt: str, reference: str) -> bool | None:
        """Whether it has what may be names in a script without capitals, of those that the reference copies.

        None if the reference copies none. Such a script shows no difference between a name and any rare word.
        """
        text, prompt, reference = map(unescaped, (text, prompt, reference))
        copied = [name for name in self._likely_names(reference) if _CASELESS.match(name) and name in prompt]
        return all(name in text for name in copied) if copied else None

    def _has_values_beyond(self, text: str, known: str, prompt: str) -> bool:
        """A capital shows no name at the start of a sentence. There it must be the prompt's, or no ordinary word."""
        folded = known.casefold()
        unknown = (name for name in self._likely_names(text) if name.istitle() and name.casefold() not in folded)
        has_new_name = any(name in prompt or not self._names.is_base_word(name) for name in unknown)
        return has_new_name or bool(invented_values(text, known))

    def _likely_names(self, text: str) -> list[str]:
        return [text[start:end] for start, end in self._names.private_spans(as_document(text))]

    def _has_same_literals(self, text: str, reference: str) -> bool:
        """Outside any thinking, code and all else that is no prose must stay as it is."""
        text, reference = final_answer(text), final_answer(reference)
        if _CODE.findall(unescaped(text)) != _CODE.findall(unescaped(reference)):
            return False
        expected = self._lines_without_prose(reference)
        return not expected or self._lines_without_prose(text) == expected

    def _lines_without_prose(self, text: str) -> list[str]:
        spans = open_text(as_document(text), self._kinds, self._scanner)
        lines = (line.strip() for start, end in sorted(spans) for line in unescaped(text[start:end]).splitlines())
        return [line for line in lines if line and not _may_be_reworded(line)]


def _may_be_reworded(line: str) -> bool:
    """Prose, even if it ends in a number, and the working of a sum.

    >>> [_may_be_reworded(line) for line in ("The fare is $4.", "Legs: 2 * 4 = 8", "#### 8", "WHERE t1.legs = 8")]
    [True, True, False, False]
    """
    return is_prose(line) or is_prose(_AMOUNT.sub("some", line)) or bool(_CALCULATION.search(line))


def _result(answer: str, prompt: str, computes: bool = False) -> str | None:
    """In the last sentence that has numbers, the last that the prompt lacks. If the task `computes`, any will do.

    >>> _result("She had 5. So she has -7 after 3 days. Good luck!", "3 and 7"), _result("It is 3.", "3 and 7")
    ('-7', None)
    """
    numbers = next(filter(None, map(_numbers, reversed(_SENTENCE_END.split(answer)))), [])
    known = set(_numbers(prompt))
    results = [number for number in numbers if number not in known] or (numbers if computes else [])
    return results[-1] if results else None


def _numbers(text: str) -> list[str]:
    return [number.replace(",", "") for number in _NUMBER.findall(text)]


def as_document(answer: str) -> Document:
    return Document((("assistant", answer),))
