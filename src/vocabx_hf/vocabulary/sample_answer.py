"""Make up an answer for the report to show: a typical one's format, with none of the text that is its own."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import cycle
from typing import Any

import regex

from vocabx_hf.corpus.rendering.document import Document
from vocabx_hf.protection.detect.keys import Protections
from vocabx_hf.tokenizer.checks import spans_of

_WORD = regex.compile(r"\\[^u]|(?<=\p{L})['’]\p{L}{1,2}\b|(\p{N}++)|((?:[\p{L}\p{M}\p{So}]|\\u\w{4})++)")
_FILLER = "some other words stand here in place of what was written"
_MAX_CHARACTERS = 600


def sample_answer(documents: Sequence[Document], new: Any, new_ids: Collection[int], protections: Protections) -> str:
    """What stays is published anyway: the new tokens, the keys and the decisions. Marks stay too."""
    answers = [
        protections.scanner.added.sub("", document.text[start : min(end, start + 4 * _MAX_CHARACTERS)]).lstrip("\n")
        for document in documents
        for start, end in document.answers()[-1:] or [(0, _MAX_CHARACTERS // 2)] * document.is_plain
    ]
    answers = sorted(filter(str.strip, answers), key=len)
    if not answers:
        return ""
    short = [answer for answer in answers if len(answer) <= _MAX_CHARACTERS] or answers[:1]
    answer = short[len(short) // 2]
    ids, spans = spans_of(new.backend_tokenizer.encode(answer, add_special_tokens=False))
    in_new = {at for i, span in zip(ids, spans, strict=True) if i in new_ids for at in range(*span)}
    named = [text for key in protections.keys for text in (key.key, *(label for *_, label in key.decisions))]
    public = {match[0] for match in _WORD.finditer(" ".join([*named, "true false null"]))}
    words, digits = cycle(_FILLER.split()), cycle("123456789")

    def replacement(match: regex.Match[str]) -> str:
        if not match.lastindex or match[0] in public or in_new.issuperset(range(*match.span())):
            return match[0]
        if match[1]:
            return "".join(next(digits) for _ in match[1])
        return next(words).title() if match[0][0].isupper() else next(words)

    return _WORD.sub(replacement, answer)
