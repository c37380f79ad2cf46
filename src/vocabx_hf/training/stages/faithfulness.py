"""Whether a model's answer says all that is true in the given one. Only prose may differ, and not in its values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import regex

from vocabx_hf.corpus.documents import Document
from vocabx_hf.measure.scoring import final_answer, json_values
from vocabx_hf.measure.writing import invented_values, n_repeated_phrases
from vocabx_hf.protection.answer_formats import BARE
from vocabx_hf.protection.copies import words_of
from vocabx_hf.protection.escapes import unescaped
from vocabx_hf.protection.free_text import open_text
from vocabx_hf.protection.keys import Protections
from vocabx_hf.training.stages.literals import code_of, is_literal, last_letter, result_of

# Where this share of the answers lead up to a number, the last one is the result even if the prompt has it too.
_MIN_RESULT_SHARE = 0.5
# A word that starts sentences in so many answers, and has no capital inside one, is no name.
_MIN_OPENER_USES = 3

_ENDS_IN_NUMBER = regex.compile(r"(?r)\d\W*+")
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
        n_answers = n_results = 0
        n_uses, named = Counter[str](), set[str]()
        for prompt, escaped in given:
            text = unescaped(escaped)
            n_answers += 1
            n_results += bool(_ENDS_IN_NUMBER.match(text) or result_of(text, prompt))
            n_uses.update(words_of(text))
            named |= invented_values(text, "")
        self._ends_in_result = n_results >= _MIN_RESULT_SHARE * n_answers
        self._ordinary = {word.title() for word in n_uses if word.islower()}
        self._ordinary |= {word for word, n in n_uses.items() if n >= _MIN_OPENER_USES} - named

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
        result = result_of(reference, prompt, self._ends_in_result)
        return (
            n_repeated_phrases(text) <= n_repeated_phrases(reference)
            and not self._has_values_beyond(text, f"{prompt}\n{reference}", prompt)
            and not self._has_values_beyond(reference, text, prompt)
            and (not result or result_of(text, prompt, self._ends_in_result) == result)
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
        has_new_name = any(name in prompt or not self._is_ordinary(name) for name in unknown)
        return has_new_name or bool(invented_values(text, known))

    def _is_ordinary(self, word: str) -> bool:
        return word in self._ordinary or self._names.is_base_word(word)

    def _likely_names(self, text: str) -> list[str]:
        return [text[start:end] for start, end in self._names.private_spans(as_document(text))]

    def _has_same_literals(self, text: str, reference: str) -> bool:
        """Outside any thinking. Where the reference is all prose, the text may have a sentence of one word."""
        ours, true = (unescaped(final_answer(each)) for each in (text, reference))
        if code_of(ours) != code_of(true) or last_letter(true) not in (None, last_letter(ours)):
            return False
        written, expected = (self._literal_lines(final_answer(each)) for each in (text, reference))
        return written == expected or (not expected and all(line.endswith(".") for line in written))

    def _literal_lines(self, text: str) -> list[str]:
        lines = []
        for start, end in sorted(open_text(as_document(text), self._kinds, self._scanner)):
            is_string = text[start - 1 : start] == '"'  # Elsewhere a backslash is LaTeX's or the code's own.
            lines += (unescaped(text[start:end]) if is_string else text[start:end]).splitlines()
        return [line for line in map(str.strip, lines) if line and is_literal(line)]


def as_document(answer: str) -> Document:
    return Document((("assistant", answer),))
