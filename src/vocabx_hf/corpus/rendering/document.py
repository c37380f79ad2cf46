"""An example as the model sees it: one text, divided into priced roles."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Document:
    parts: tuple[tuple[str, str], ...]
    """(role, text) in order. An assistant part is one whole answer, with its end-of-turn token."""
    image_digests: tuple[str, ...] = ()
    """They tell apart examples that have one text and other images."""

    @property
    def text(self) -> str:
        return "".join([text for _, text in self.parts])

    def spans(self) -> Iterator[tuple[str, int, int]]:
        """(role, start, end) of each part, in characters."""
        start = 0
        for role, text in self.parts:
            yield role, start, start + len(text)
            start += len(text)

    def answers(self) -> list[tuple[int, int]]:
        return [(start, end) for role, start, end in self.spans() if role == "assistant"]

    @property
    def is_plain(self) -> bool:
        return self.parts[0][0] == "text"

    def map(self, change: Callable[[str], str]) -> Document:
        return Document(tuple((role, change(text)) for role, text in self.parts), self.image_digests)
