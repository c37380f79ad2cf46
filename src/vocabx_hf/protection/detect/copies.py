"""Find the text that answers copy from their prompts, in any format.

A word that is in both need not be a copy: "the" is in most prompts and most answers. So a sample shows which words
are incidental, because their being in the answer says little about their being in the prompt.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from os.path import commonprefix

from vocabx_hf.corpus.rendering.document import Document
from vocabx_hf.tokenizer.patterns import UNSPACED

Span = tuple[int, int]

_WORD = re.compile(rf"\d+(?:[.,:/-]\d+)+|[^\W{UNSPACED[1:-1]}]+|{UNSPACED}")
_MIN_USES = 5
_MAX_REACH = 200


class CopyFinder:
    def __init__(self, sample: Sequence[Document]) -> None:
        in_prompt: Counter[str] = Counter()
        in_answer: Counter[str] = Counter()
        in_both: Counter[str] = Counter()
        for document in sample:
            asked = words_of(_request(document))
            answered = {word for role, text in document.parts if role == "assistant" for word in _WORD.findall(text)}
            in_prompt.update(asked)
            in_answer.update(answered)
            in_both.update(asked & answered)
        self._incidental = {
            word
            for word, n in in_answer.items()
            if n >= _MIN_USES and in_both[word] / n < max(0.5, (1 + in_prompt[word] / len(sample)) / 2 + 0.01)
        }
        n_copied = sum(n for word, n in in_both.items() if word not in self._incidental)
        self.is_common = n_copied >= 0.2 * len(sample)
        """Whether copying is part of the task."""

    def copies(self, document: Document) -> Iterator[tuple[Span, Span]]:
        """Each copied word, and the longest run of whole words around it that the prompt has too."""
        text, request = document.text, _request(document)
        asked: set[str] | None = None
        for start, end in document.answers():
            reached = (0, 0)
            for match in _WORD.finditer(text, start, end):
                if match[0] in self._incidental:
                    continue
                asked = words_of(request) if asked is None else asked
                if match[0] in asked:
                    if match.end() > reached[1]:
                        reached = _run_around(text[start:end], match.start() - start, request, match[0], start)
                    yield match.span(), reached


def words_of(text: str) -> set[str]:
    return set(_WORD.findall(text))


def _request(document: Document) -> str:
    return "\0".join(text for role, text in document.parts if role in ("user", "tool"))


def _run_around(answer: str, at: int, request: str, word: str, offset: int) -> Span:
    source = request.rfind(word)
    behind = (text[max(place - _MAX_REACH, 0) : place][::-1] for text, place in ((answer, at), (request, source)))
    start = at - len(commonprefix(list(behind)))
    end = at + len(
        commonprefix([answer[at : at + _MAX_REACH + len(word)], request[source : source + _MAX_REACH + len(word)]])
    )
    words = [
        m.span() for m in _WORD.finditer(answer, max(start - 1, 0), end + 1) if start <= m.start() and m.end() <= end
    ]
    return offset + min([at, *(a for a, _ in words)]), offset + max([at + len(word), *(b for _, b in words)])
