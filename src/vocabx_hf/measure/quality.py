"""Score a trained model on held-out rows, for the report."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from vocabx_hf.corpus.render import Renderer
from vocabx_hf.measure.generation import answer_rows, bits_per_byte
from vocabx_hf.measure.scoring import Answer, score
from vocabx_hf.report import Report, Section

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
        report.quality["warnings"] = _warnings(report.quality)
        report.warnings += report.quality["warnings"]
    return answers


def rows_within(rows: Sequence[Any], tokenizer: Any, max_length: int | None) -> list[Any]:
    """Without the chats that training would have cut short. Plain text is scored in windows, so all of it stays."""
    documents = map(Renderer(tokenizer).render, rows)
    return [
        row
        for row, document in zip(rows, documents, strict=True)
        if document.is_plain or not max_length or len(tokenizer.encode(document.text, verbose=False)) <= max_length
    ]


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
