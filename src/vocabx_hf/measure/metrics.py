"""Choose the metrics that fit a task's answers. Each scores one answer, so that two models can be compared in pairs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import regex
from sacrebleu import CHRF

from vocabx_hf.corpus.rendering.document import Document
from vocabx_hf.measure.scoring import Answer, final_answer, is_exact, json_values, values_by_key
from vocabx_hf.protection.detect.choices import find_choices
from vocabx_hf.protection.detect.copies import CopyFinder, words_of
from vocabx_hf.tokenizer.patterns import UNSPACED

Metric = Callable[[str, Answer], float | None]
"""Takes the prompt and an answer. It gives None where the reference has nothing for it to judge."""

_SENTENCE = regex.compile(
    rf"(?:\p{{L}}[\p{{L}}\p{{M}}'’,]*+ ){{2}}[^\n]{{0,200}}?\S[.!?।؟](?!\S)|{UNSPACED}{{6}}|(?: \p{{Ll}}++){{6}}"
)
_FINAL_NUMBER = regex.compile(r"(\S{2,12}+\s*+\$?)(-?\d[\d,]*+(?:\.\d+)?)\W{0,3}$")
_PROSE_CHARACTERS = 40
# Where the control gets this share of sentences word for word, they are a format, and one wrong word matters.
_MIN_EXACT_SHARE = 0.25
_MIN_SHARE_JUDGED = 0.2
_N_SEARCHED = 500


def fitting_metrics(prompts: Sequence[str], answers: Sequence[Answer], keys: Sequence[str]) -> dict[str, Metric]:
    """`answers` are the control's, and `keys` are those known to hold decisions."""
    references = [final_answer(answer.reference) for answer in answers]
    records = list(filter(None, map(json_values, references)))
    exact: dict[str, Metric] = {"exact_match": lambda _, answer: is_exact(answer)}
    if len(records) > len(references) / 2:
        if not (prose := _prose_keys(records)):
            return exact
        return {"fields": partial(_same_fields, prose), "chrf": _chrf}
    if fmean(bool(_SENTENCE.search(reference)) for reference in references) < 0.5:
        return exact

    finder = CopyFinder([_document(*pair) for pair in zip(prompts, references, strict=True)])
    choices = find_choices(
        [reference[:400] + "\0" + reference[400:][-400:] for reference in references[:_N_SEARCHED]], 0.5
    )
    found: dict[str, Metric] = exact if fmean(map(is_exact, answers)) >= _MIN_EXACT_SHARE else {}
    found |= {"chrf": _chrf, "copied_values": partial(_has_copies, finder)}
    found["decisions"] = partial(_same_decisions, choices, keys, _final_lead(references))
    return {
        name: metric
        for name, metric in found.items()
        if fmean(score is not None for score in map(metric, prompts, answers)) >= _MIN_SHARE_JUDGED
    }


def _chrf(_: str, answer: Answer) -> float:
    return CHRF().sentence_score(final_answer(answer.text), [final_answer(answer.reference)]).score / 100


def _document(prompt: str, reference: str) -> Document:
    return Document((("user", prompt), ("assistant", reference)))


def _has_copies(finder: CopyFinder, prompt: str, answer: Answer) -> float | None:
    """Whether the answer holds every word that the reference copies from the prompt."""
    document = _document(prompt, final_answer(answer.reference))
    copied = {document.text[start:end] for (start, end), _ in finder.copies(document)}
    return copied <= words_of(final_answer(answer.text)) if copied else None


def _final_lead(references: Sequence[str]) -> str | None:
    """What stands before the number that ends nearly every reference, as in `The answer is 4.`"""
    leads = Counter(match[1] for text in references if (match := _FINAL_NUMBER.search(text[-80:])))
    return next((lead for lead, n in leads.most_common(1) if n >= 0.8 * len(references)), None)


def _same_decisions(
    choices: Sequence[Any], keys: Sequence[str], lead: str | None, _: str, answer: Answer
) -> float | None:
    def decisions(text: str) -> list[Any]:
        number = _FINAL_NUMBER.search(text[-80:]) if lead else None
        return [
            *([value.text for value in choice.find(text)] for choice in choices),
            *(values_by_key(text)[key] for key in keys),
            number and number[2].replace(",", ""),
        ]

    expected, given = (decisions(final_answer(text)) for text in (answer.reference, answer.text))
    return all(a == b for a, b in zip(expected, given, strict=True) if a) if any(expected) else None


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, (dict, list)) and value:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, (*path, key))
    else:
        yield path, value


def _key(path: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(part for part in path if isinstance(part, str))


def _prose_keys(records: Sequence[Any]) -> set[tuple[str, ...]]:
    """The keys whose values are long and seldom repeat, such as a comment. No model gets those word for word."""
    by_key = defaultdict(list)
    for record in records:
        for path, value in _leaves(record):
            if isinstance(value, str):
                by_key[_key(path)].append(value)
    return {
        key
        for key, texts in by_key.items()
        if len(set(texts)) > len(texts) / 2
        and fmean(len(text.encode()) >= _PROSE_CHARACTERS and bool(_SENTENCE.search(text)) for text in texts) >= 0.5
    }


def _same_fields(prose: set[tuple[str, ...]], _: str, answer: Answer) -> float:
    """Exact match, but a key of prose need only be there."""
    given, expected = (
        {
            path: ... if _key(path) in prose else value
            for path, value in _leaves(json_values(text) or final_answer(text))
        }
        for text in (answer.text, answer.reference)
    )
    return answer.stopped and given == expected
