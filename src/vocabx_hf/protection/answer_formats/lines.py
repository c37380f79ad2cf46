"""`Label: value` on a line of its own, with or without Markdown's bullets and bold type."""

from __future__ import annotations

from vocabx_hf.protection.answer_formats.interface import AnswerFormat
from vocabx_hf.protection.answer_formats.json_values import OBJECT_START


class LabelledLine(AnswerFormat):
    pattern = (
        r"(?<![^\n])(?:[-*] )?(?P<lead>\*{0,2}(?P<key>\p{L}[\p{L}\p{M}\p{N} _-]{0,39}+)\*{0,2}(?::\*{0,2} |：))"
        rf"(?![^\n]*{OBJECT_START})(?P<value>[^\s{{\[][^\n]*+)"
    )
    value_pattern = r"[^\n]+"
    closing = "\n"
    min_share = 0.05
