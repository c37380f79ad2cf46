"""Score a trained model on held-out rows, for the report."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from vocabx_hf.corpus.render import Renderer
from vocabx_hf.corpus.values import scan
from vocabx_hf.measure.generation import Answer, answer_rows, bits_per_byte
from vocabx_hf.report import Report, Section

_WRAPPING = re.compile(r"\A.*</think>|```(?:json)?|</?tool_call>", re.DOTALL)
_MAX_SPELT_OUT = 0.1


def measure_quality(model: Any, tokenizer: Any, rows: Sequence[Any], report: Report) -> list[Answer]:
    """Fill `report.quality` and add its warnings. Returns the model's answers."""
    renderer = Renderer(tokenizer)
    documents = [renderer.render(row) for row in rows]
    answers = answer_rows(model, tokenizer, rows)
    report.quality = {
        "basis": "measured",
        "data": f"{len(rows):,} evaluation rows",
        "control": None,
        "bits_per_byte": round(bits_per_byte(model, tokenizer, documents), 4),
    }
    if answers:
        keys = [found["key"] for found in report.protected["keys"] if found["kind"] == "decision"]
        new_texts = {token.text for token in report.new_tokens}
        report.quality |= score(answers, keys) | _token_use(answers, tokenizer, new_texts)
        report.warnings += _warnings(report.quality)
    return answers


def is_exact(answer: Answer) -> bool:
    return answer.stopped and answer.text.strip() == answer.reference.strip()


def score(answers: Sequence[Answer], decision_keys: Iterable[str]) -> Section:
    """Exact match; valid JSON, where the reference is JSON; and for each key, whether all its values are right."""
    by_key: dict[str, list[bool]] = {key: [] for key in decision_keys}
    for answer in answers:
        expected, given = _values(answer.reference), _values(answer.text)
        for key in by_key.keys() & expected.keys():
            by_key[key].append(expected[key] == given[key])
    return {
        "exact_match": _share(map(is_exact, answers)),
        "valid_json": _share(a.stopped and _is_json(a.text) for a in answers if _is_json(a.reference)),
        "decisions": {key: _share(right) for key, right in by_key.items() if right},
        "stopped": _share(answer.stopped for answer in answers),
    }


def _token_use(answers: Sequence[Answer], tokenizer: Any, new_texts: set[str]) -> Section:
    pieces = [tokenizer.decode([i]) for answer in answers for i in answer.ids[: len(answer.ids) - answer.stopped]]
    n_shortest = sum(len(tokenizer.tokenize(answer.text)) for answer in answers)
    n_characters = sum(map(len, pieces))
    return {
        "generated_tokens_per_answer": round(fmean(len(answer.ids) for answer in answers), 2),
        "text_in_new_tokens": round(sum(len(piece) for piece in pieces if piece in new_texts) / (n_characters or 1), 4),
        "spelt_out": round(max(1 - n_shortest / len(pieces), 0), 4) if pieces else 0,
    }


def _warnings(quality: Section) -> list[str]:
    warnings = []
    if quality["stopped"] < 0.98:
        warnings.append(
            f"The model failed to stop in {1 - quality['stopped']:.0%} of its answers. Train it for longer, and "
            "check that the end-of-turn token is in the loss."
        )
    if quality["spelt_out"] > _MAX_SPELT_OUT:
        warnings.append(
            f"The model spells macros out: {quality['spelt_out']:.0%} of the tokens that it writes are more than "
            "its text needs. Train it for longer or at a higher learning rate."
        )
    return warnings


def _values(text: str) -> dict[str, list[str]]:
    values = defaultdict(list)
    for value in scan(_WRAPPING.sub("", text)):
        values[value.key].append(value.text)
    return values


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(_WRAPPING.sub("", text)), (dict, list))
    except (ValueError, RecursionError):
        return False


def _share(outcomes: Iterable[bool]) -> float | None:
    counted = list(outcomes)
    return round(fmean(counted), 4) if counted else None
