"""Compare a model's answers with the expected ones."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from statistics import fmean
from typing import Any

from vocabx_hf.protection.answer_formats import Choice, with_paths
from vocabx_hf.protection.choices import find_choices
from vocabx_hf.report import sections

_THINKING = re.compile(r"\A.*(?:</think>|\[/THINK\]|<\|channel\|>final<\|message\|>)", re.DOTALL)
_WRAPPING = re.compile(r"\s*(?:(?:```(?:json)?|</?tool_call>)\s*)*")
_CALL_TAG = re.compile(r"</?tool_call>")
# The search for choices needs about this many answers.
_N_SEARCHED = 100
# A decision stands near the start of its answer.
_N_SEARCHED_CHARACTERS = 800
_DECODER = json.JSONDecoder(parse_int=lambda text: (Decimal(text),), parse_float=lambda text: (Decimal(text),))


@dataclass(frozen=True)
class Answer:
    reference: str
    text: str
    ids: list[int]
    """As generated, with the token that stopped it."""
    stopped: bool


def final_answer(text: str) -> str:
    """
    >>> final_answer("<think>Hm.</think> 4")
    '4'
    """
    return _THINKING.sub("", text).strip()


def json_values(text: str) -> list[Any] | None:
    """The objects and arrays that a final answer consists of, bare, fenced or as tool calls; None if it is not JSON.

    A number comes in a tuple, so that 1 equals 1.0 and does not equal true.
    """
    text = final_answer(text)
    values = []
    at = 0
    try:
        while (found := _WRAPPING.match(text, at)) and found.end() < len(text):
            value, at = _DECODER.raw_decode(text, found.end())
            values.append(value)
    except (ValueError, ArithmeticError, RecursionError):
        return None
    return values if values and all(isinstance(value, (dict, list)) for value in values) else None


def has_call_tags(answer: Answer) -> bool:
    """Whether it has the reference's tags, without which no server parses a call."""
    return _CALL_TAG.findall(final_answer(answer.text)) == _CALL_TAG.findall(final_answer(answer.reference))


def is_exact(answer: Answer) -> bool:
    """Whether the model stopped, and its final answer is the reference's. JSON is compared as JSON."""
    given, expected = (json_values(text) or final_answer(text) for text in (answer.text, answer.reference))
    return answer.stopped and given == expected and has_call_tags(answer)


def score(answers: Sequence[Answer], decision_keys: Iterable[str]) -> sections.Scores:
    """Exact match; valid JSON, where the reference is JSON; and for each key, whether all its values are right."""
    by_key: dict[str, list[bool]] = {key: [] for key in decision_keys}
    choices = _choices_by_key(answers) if by_key else {}
    for answer in answers:
        expected, given = (values_by_key(text, choices) for text in (answer.reference, answer.text))
        for key in by_key.keys() & expected.keys():
            by_key[key].append(expected[key] == given[key])
    return {
        "exact_match": _share(map(is_exact, answers)),
        "valid_json": _share(a.stopped and bool(json_values(a.text)) for a in answers if json_values(a.reference)),
        "decisions": {key: _share(right) for key, right in by_key.items() if right},
        "stopped": _share(answer.stopped for answer in answers),
    }


def values_by_key(text: str, choices: Mapping[str, Choice] | None = None) -> dict[str, list[str]]:
    """A JSON value is listed under its key, and under its dotted path too."""
    values = defaultdict(list)
    text = final_answer(text)
    for path, value in with_paths(text):
        for key in {value.key, path}:
            values[key].append(value.text)
    for key, choice in (choices or {}).items():
        found = [value.text for value in choice.find(text)]
        if found:
            values[f"{key} (choice)"] = found
            values.setdefault(key, found)
    return values


def _choices_by_key(answers: Sequence[Answer]) -> dict[str, Choice]:
    """The decisions that have no key, found again in the references as they were in the training answers."""
    references = [final_answer(answer.reference)[:_N_SEARCHED_CHARACTERS] for answer in answers]
    prose = [reference for reference in references if not json_values(reference)]
    # The search needs a number of uses, which a few evaluation examples reach only when repeated.
    n_repeats = math.ceil(_N_SEARCHED / max(len(prose), 1))
    return {choice.key: choice for choice in find_choices((prose * n_repeats)[:_N_SEARCHED], 0.1)}


def _share(outcomes: Iterable[bool]) -> float | None:
    counted = list(outcomes)
    return round(fmean(counted), 4) if counted else None
