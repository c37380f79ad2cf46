"""A decision that was found in the data. It has no known syntax, so it is recognised by its labels."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import regex

from vocabx_hf.protection.answer_formats.interface import AnswerFormat, Conventions, Value
from vocabx_hf.tokenizer.patterns import END, UNSPACED, escape, trie

START_KEY = "(start)"
END_KEY = "(end)"
_WORD_END = rf"(?:(?![\p{{L}}\p{{M}}\p{{N}}_])|(?={UNSPACED})|(?<={UNSPACED}))"
_WORD_START = r"(?<![\p{L}\p{M}\p{N}_ ])"


class Choice(AnswerFormat):
    def __init__(
        self, key: str, leads: tuple[str, ...], labels: frozenset[str], closings: frozenset[str], edge: str = ""
    ) -> None:
        """`closings` holds each character that was seen after a label, and "" for the answer's end.

        A label with no text of its own before it has an `edge`: it counts only at the answer's start, or at its end.
        """
        self.key, self.leads, self.labels, self._closings, self._edge = key, leads, labels, closings, edge
        self.closing = min(closings).replace("\0", "")
        self.value_pattern = trie(labels) + _WORD_END
        if leads[0] == " " and "\0" not in closings:  # To the tokenizer, the label could be any word of the text.
            self.value_pattern += f"(?={'|'.join(escape(each) or END for each in sorted(closings))})"
        first, *others = (escape(lead) or _WORD_START for lead in leads)
        first = {START_KEY: rf"\A{first}", END_KEY: rf"{first}(?={self.value_pattern}\W*\Z)"}.get(edge, first)
        self._finder = regex.compile(f"(?P<lead>{'|'.join([first, *others])})(?P<value>{self.value_pattern})")

    def keeping(self, admits: Callable[[str], bool]) -> Choice:
        """With only the labels that may be written into the tokenizer."""
        return Choice(self.key, self.leads, frozenset(filter(admits, self.labels)), self._closings, self._edge)

    def find(self, answer: str) -> Iterator[Value]:
        for match in self._finder.finditer(answer):
            yield Value(self.key, self, match["lead"], match["value"], match.start("value"))

    def rules(self, lead: str, conventions: Conventions) -> list[tuple[str, str]]:
        return super().rules(lead, conventions) if lead else [("", _WORD_START + self.value_pattern)]
